#pragma once

#include <ATen/Context.h>
#include <ATen/core/Generator.h>

#include <mutex>

namespace autoremat::detail {

inline at::Generator default_generator(at::Device device) {
  return at::globalContext().defaultGenerator(device);
}

inline at::Generator copy_of(at::Generator generator) {
  std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

inline void set_state(at::Generator generator, const at::Generator& state) {
  std::scoped_lock lock(generator.mutex());
  generator.set_state(state.get_state());
}

}  // namespace autoremat::detail
