#pragma once

#include <detddp/metrics.h>

#include <span>

#include "engine/step_report.h"
#include "support/lazy.h"

namespace detddp::detail {

/// The loss summed over all items of some steps, their number, and the steps' metrics.
struct Totals {
  /// Moves them out of the report of all workers, for a batch of `samples`. What is on one of the
  /// `devices`' GPUs stays there until it is asked for. `what` names the call.
  static Totals take(StepReport& report, const char* what, std::int64_t samples,
                     std::span<const c10::Device> devices = {});

  Totals& operator+=(const Totals& other);
  /// A float64 scalar on the CPU.
  at::Tensor mean_loss() const;

  Lazy<double> loss;
  double count = 0;
  Lazy<Metrics> metrics;
};

}  // namespace detddp::detail
