#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>

namespace detddp {

/// Totals of what the replicas passed to `Replica::record`, summed in the fixed order.
struct Metrics {
  /// The samples behind the totals.
  std::int64_t samples = 0;
  /// Integers are summed as int64, and everything else as float64.
  std::map<std::string, at::Tensor> sums;

  /// Throws `Error` if no replica recorded `name`.
  const at::Tensor& sum(const std::string& name) const;
  /// A scalar's total over the number of samples.
  double mean(const std::string& name) const;

  Metrics& operator+=(const Metrics& other);
};

}  // namespace detddp
