#pragma once

#include <locale>
#include <string>

namespace detddp::test {

/// Writes 1234 as "1,234", as en_US does, and needs no locale to be installed.
inline std::locale grouping_locale() {
  struct Thousands : std::numpunct<char> {
    std::string do_grouping() const override { return "\3"; }
  };
  return {std::locale::classic(), new Thousands};
}

}  // namespace detddp::test
