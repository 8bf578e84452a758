#pragma once

// Environment variables. An empty one counts as unset.

#include <cstdint>
#include <optional>
#include <string>

namespace detddp::detail {

std::optional<std::string> variable(const char* name);

/// Throws `Error` unless the variable is unset, or a whole number in [low, high].
std::optional<std::int64_t> integer_variable(const char* name, std::int64_t low, std::int64_t high);

}  // namespace detddp::detail
