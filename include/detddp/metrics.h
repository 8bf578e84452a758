#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace detddp {

/// Totals of what the replicas passed to `Replica::record`, summed in the fixed order.
struct Metrics {
  /// The samples behind the totals.
  std::int64_t samples = 0;
  /// Integers are summed as int64, and everything else as float64.
  std::map<std::string, at::Tensor> sums;
  /// What the callbacks returned for each sample, joined in batch order. They are on the CPU, and
  /// the same in every process.
  // NOLINTNEXTLINE(readability-redundant-member-init): so that a braced list may leave it out.
  std::vector<at::Tensor> outputs = {};

  /// Throws `Error` if no replica recorded `name`.
  const at::Tensor& sum(const std::string& name) const;
  /// A scalar's total over the number of samples.
  double mean(const std::string& name) const;

  Metrics& operator+=(const Metrics& other);
};

namespace detail {

/// `+=` over many batches, which joins their outputs only once.
class MetricsSum {
 public:
  void add(Metrics batch);
  Metrics take();

 private:
  Metrics totals_;
  /// By output.
  std::vector<std::vector<at::Tensor>> parts_;
};

}  // namespace detail
}  // namespace detddp
