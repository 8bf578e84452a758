#pragma once

#include <string>
#include <vector>

namespace detddp::detail {

/// One named fact about a run, in words that a user can read and two runs can compare.
struct Field {
  std::string name;
  std::string value;

  bool operator==(const Field&) const = default;
};

using Fields = std::vector<Field>;

}  // namespace detddp::detail
