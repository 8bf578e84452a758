#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace detddp::detail {

using Json = nlohmann::json;

/// Nothing unless `text` is a JSON object that nests no deeper than our files do. The parser would
/// spend tens of bytes on each bracket of a damaged file.
inline std::optional<Json> parse_object(std::string_view text) {
  constexpr int kMaxDepth = 8;
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') {
      ++i;
    } else if (c == '"') {
      quoted = !quoted;
    } else if (!quoted) {
      depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    }
    if (depth > kMaxDepth) {
      return std::nullopt;
    }
  }
  Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return value.is_object() ? std::optional(std::move(value)) : std::nullopt;
}

/// `text` if it is UTF-8. Otherwise each of its bytes above 127 is written as \xNN.
inline std::string as_utf8(const std::string& text) {
  const auto is_high = [](char c) { return static_cast<unsigned char>(c) > 127; };
  const auto dumped = [&](Json::error_handler_t on_error) {
    return Json(text).dump(-1, ' ', false, on_error);
  };
  if (std::ranges::none_of(text, is_high) ||
      dumped(Json::error_handler_t::ignore) == dumped(Json::error_handler_t::replace)) {
    return text;
  }
  std::string escaped;
  for (const char c : text) {
    escaped +=
        is_high(c) ? fmt::format("\\x{:02x}", static_cast<unsigned char>(c)) : std::string(1, c);
  }
  return escaped;
}

/// On one line. Bytes that are not UTF-8 become U+FFFD.
inline std::string to_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace detddp::detail
