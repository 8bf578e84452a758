#pragma once

#include <detddp/state_dict.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <cstdint>
#include <vector>

namespace detddp {

/// Linear warm-up, then cosine decay, with the same bits on every machine. Call `step()` after each
/// of the optimizer's. In step `t`, from 0, each group's rate is its first one times:
///
///     (t + 1) / warmup                                  while t < warmup
///     floor + (1 - floor) * (1 + cos(pi * x)) / 2       x = min(1, (t - warmup) / (total -
///     warmup))
///
/// A group that is added later keeps its own rate until the next `step()`.
class WarmupCosineLR : public torch::optim::LRScheduler, public Stateful {
 public:
  /// Sets the rates of step 0. Throws `Error` unless 0 <= warmup < total and 0 <= floor <= 1.
  WarmupCosineLR(torch::optim::Optimizer& optimizer, std::int64_t warmup, std::int64_t total,
                 double floor = 0);

  void state_dict(StateDict& state) override;

 private:
  std::vector<double> get_lrs() override;
  std::vector<double> rates_at(std::int64_t step);

  std::int64_t warmup_;
  std::int64_t total_;
  double floor_;
  std::vector<double> base_rates_;
};

}  // namespace detddp
