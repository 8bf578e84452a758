#pragma once

#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>

namespace detddp::detail {

/// The shortest text that reads back as exactly this number, in any locale.
template <typename Number>
std::string to_text(Number value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

/// Nothing unless all of `text` is one number that fits.
template <typename Number>
std::optional<Number> from_text(std::string_view text) {
  Number value{};
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && stop == text.end() ? std::optional(value) : std::nullopt;
}

}  // namespace detddp::detail
