#pragma once

// Environment variables. An empty one counts as unset.

#include <cstdint>
#include <optional>
#include <string>

namespace detddp::detail {

std::optional<std::string> variable(const char* name);

/// Throws `Error` unless the variable is unset, or a whole number in [low, high].
std::optional<std::int64_t> integer_variable(const char* name, std::int64_t low, std::int64_t high);

/// Sets a variable for as long as it lives, for a library that has no other switch.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value);
  ~ScopedVariable();
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

 private:
  const char* name_;
  std::optional<std::string> outer_;
};

}  // namespace detddp::detail
