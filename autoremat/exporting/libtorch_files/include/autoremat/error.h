#pragma once

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

namespace autoremat::detail {

/// Throws a `c10::Error` whose `what()` is the joined parts, with no C++ backtrace after them.
template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw c10::Error(std::string(c10::str(parts...)));
}

}  // namespace autoremat::detail
