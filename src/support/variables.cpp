#include "support/variables.h"

#include <cstdlib>

#include "support/error.h"
#include "support/numbers.h"

namespace detddp::detail {

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') {
    return std::nullopt;
  }
  return value;
}

std::optional<std::int64_t> integer_variable(const char* name, std::int64_t low,
                                             std::int64_t high) {
  const auto text = variable(name);
  if (!text) {
    return std::nullopt;
  }
  const auto value = from_text<std::int64_t>(*text);
  if (!value || *value < low || *value > high) {
    fail("the variable ", name, " is \"", *text, "\"; set it to a whole number from ", low, " to ",
         high);
  }
  return value;
}

ScopedVariable::ScopedVariable(const char* name, const char* value)
    : name_(name), outer_(variable(name)) {
  setenv(name, value, /*replace=*/1);
}

ScopedVariable::~ScopedVariable() {
  if (outer_) {
    setenv(name_, outer_->c_str(), /*replace=*/1);
  } else {
    unsetenv(name_);
  }
}

}  // namespace detddp::detail
