// Reads JSON. libtorch ships no library for it, and an export is to need nothing else.
#pragma once

#include <cstdint>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "error.h"

namespace autoremat::detail {

struct Json {
  enum class Kind { null, boolean, integer, real, string, array, object };

  Kind kind = Kind::null;
  int64_t integer = 0;  ///< Also 0 or 1 for a boolean.
  double real = 0;
  std::string text;
  std::vector<Json> items;        ///< An array's elements, or an object's values.
  std::vector<std::string> keys;  ///< An object's keys.

  const Json* find(std::string_view key) const {
    for (size_t i = 0; i < keys.size(); ++i) {
      if (keys[i] == key) return &items[i];
    }
    return nullptr;
  }

  const Json& operator[](std::string_view key) const {
    if (const Json* found = find(key)) return *found;
    fail("A file of the export is damaged: the field \"", key, "\" is missing.");
  }

  std::vector<int64_t> integers() const {
    std::vector<int64_t> found;
    for (const Json& item : items) found.push_back(item.integer);
    return found;
  }
};

class JsonParser {
 public:
  static Json parse(std::string_view text, const std::string& file) {
    JsonParser parser(text, file);
    Json value = parser.value(0);
    parser.skip_space();
    parser.require(parser.at_ == text.size());
    return value;
  }

 private:
  static constexpr int kDeepest = 256;

  JsonParser(std::string_view text, const std::string& file) : text_(text), file_(file) {}

  Json value(int depth) {
    require(depth < kDeepest);
    Json found;
    if (take("{")) {
      found.kind = Json::Kind::object;
      elements(found, "}", depth);
    } else if (take("[")) {
      found.kind = Json::Kind::array;
      elements(found, "]", depth);
    } else if (take("\"")) {
      found.kind = Json::Kind::string;
      found.text = rest_of_string();
    } else if (bool truth = take("true"); truth || take("false")) {
      found.kind = Json::Kind::boolean;
      found.integer = truth;
    } else if (!take("null")) {
      number(found);
    }
    return found;
  }

  void elements(Json& container, std::string_view close, int depth) {
    if (take(close)) return;
    do {
      if (container.kind == Json::Kind::object) {
        require(take("\""));
        container.keys.push_back(rest_of_string());
        require(take(":"));
      }
      container.items.push_back(value(depth + 1));
    } while (take(","));
    require(take(close));
  }

  void number(Json& found) {
    auto digits = text_.substr(at_, text_.find_first_not_of("+-.0123456789eE", at_) - at_);
    std::istringstream stream{std::string(digits)};
    stream.imbue(std::locale::classic());
    bool whole = digits.find_first_of(".eE") == std::string_view::npos;
    found.kind = whole ? Json::Kind::integer : Json::Kind::real;
    whole ? stream >> found.integer : stream >> found.real;
    require(!stream.fail() && stream.eof());
    at_ += digits.size();
  }

  std::string rest_of_string() {
    constexpr std::string_view escapes = "\"\\/bfnrt", meanings = "\"\\/\b\f\n\r\t";
    std::string found;
    for (char c = next(); c != '"'; c = next()) {
      if (c != '\\') {
        found += c;
      } else if (c = next(); c == 'u') {
        append_utf8(found, code_point());
      } else {
        require(escapes.find(c) != std::string_view::npos);
        found += meanings[escapes.find(c)];
      }
    }
    return found;
  }

  uint32_t code_point() {
    uint32_t unit = 0;
    for (int i = 0; i < 4; ++i) {
      size_t digit = std::string_view("0123456789abcdef").find(static_cast<char>(next() | 0x20));
      require(digit != std::string_view::npos);
      unit = unit * 16 + static_cast<uint32_t>(digit);
    }
    bool first_of_pair = unit >> 10 == 0x36 && text_.substr(at_, 2) == "\\u";
    if (!first_of_pair) return unit;
    at_ += 2;
    return 0x10000 + ((unit & 0x3FF) << 10) + (code_point() & 0x3FF);
  }

  static void append_utf8(std::string& text, uint32_t point) {
    constexpr uint32_t leads[] = {0x00, 0xC0, 0xE0, 0xF0};
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    text += static_cast<char>(leads[more] | point >> 6 * more);
    while (more-- > 0) text += static_cast<char>(0x80 | (point >> 6 * more & 0x3F));
  }

  char next() {
    require(at_ < text_.size());
    return text_[at_++];
  }

  void skip_space() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool take(std::string_view token) {
    skip_space();
    bool found = text_.substr(at_, token.size()) == token;
    if (found) at_ += token.size();
    return found;
  }

  void require(bool valid) const {
    if (!valid) fail(file_, " is damaged: its JSON breaks off or is invalid at byte ", at_, ".");
  }

  std::string_view text_;
  const std::string& file_;
  size_t at_ = 0;
};

inline std::string json_quoted(std::string_view text) {
  std::string result = "\"";
  for (unsigned char c : text) {
    if (c >= 0x20 && c != '"' && c != '\\') {
      result += static_cast<char>(c);
    } else {
      result += {'\\', 'u', '0', '0', "0123456789abcdef"[c / 16], "0123456789abcdef"[c % 16]};
    }
  }
  return result + '"';
}

}  // namespace autoremat::detail
