#pragma once

#include <detddp/detail/nested.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/parameter_set.h"
#include "engine/reducer.h"
#include "engine/step_report.h"

namespace detddp::detail {

/// Sums one module's gradients over the replicas: dense ones in buckets, and sparse ones in the
/// step's report.
class GradientSync {
 public:
  GradientSync(const ParameterSet& originals, std::string module_name, DistContext& dist,
               std::int64_t bucket_bytes);

  /// Starts a step, for the parameters that are trainable now.
  void start(std::span<const Range> workers);
  Reducer& reducer() { return reducer_; }

  /// An undefined gradient is missing.
  void add(std::size_t worker, std::int64_t rank, std::size_t parameter, at::Tensor gradient,
           StepReport& report);
  /// The worker has no more gradients for this parameter.
  void mark_ready(std::size_t worker, std::size_t parameter);

  /// The totals by parameter, each in its `sum_type`. Undefined where no replica had a gradient.
  Tensors take(StepReport& total);

 private:
  std::string name_in_report(std::size_t parameter) const;

  const ParameterSet* originals_;
  std::string module_name_;
  /// By parameter: its index in the reducer.
  std::vector<std::optional<std::size_t>> bucketed_;
  Reducer reducer_;
};

}  // namespace detddp::detail
