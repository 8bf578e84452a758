#include <detddp/lr_scheduler.h>

#include <algorithm>
#include <limits>

#include "kernels/portable_math.h"
#include "support/error.h"

namespace detddp {
namespace {

// (1 + cos(pi * x)) / 2 for x in [0, 1], as the square of the half angle's cosine.
double cosine_decay(double x) {
  constexpr double kQuarterTurn = std::numbers::pi / 2;
  const double half = x <= 0.5 ? detail::portable_cos(x * kQuarterTurn)
                               : detail::portable_sin((1 - x) * kQuarterTurn);
  return half * half;
}

}  // namespace

WarmupCosineLR::WarmupCosineLR(torch::optim::Optimizer& optimizer, std::int64_t warmup,
                               std::int64_t total, double floor)
    : LRScheduler(optimizer), warmup_(warmup), total_(total), floor_(floor) {
  detail::check_range("WarmupCosineLR: the total steps", total, 1,
                      std::numeric_limits<decltype(step_count_)>::max());
  detail::check_range("WarmupCosineLR: the warm-up steps", warmup, 0, total - 1);
  if (std::isnan(floor) || floor < 0 || floor > 1) {
    detail::fail("WarmupCosineLR: the floor is ", floor,
                 "; give a share of the first rate, from 0 to 1");
  }
  for (std::size_t group = 0; const double rate : rates_at(0)) {
    optimizer.param_groups()[group++].options().set_lr(rate);
  }
}

void WarmupCosineLR::state_dict(StateDict& state) { state.add(base_rates_, "base rates"); }

// LibTorch counts the step after this.
std::vector<double> WarmupCosineLR::get_lrs() { return rates_at(std::int64_t{step_count_} + 1); }

std::vector<double> WarmupCosineLR::rates_at(std::int64_t step) {
  const auto ratio = [](std::int64_t part, std::int64_t whole) {
    return static_cast<double>(std::min(part, whole)) / static_cast<double>(whole);
  };
  const double factor =
      step < warmup_
          ? ratio(step + 1, warmup_)
          : floor_ + ((1 - floor_) * cosine_decay(ratio(step - warmup_, total_ - warmup_)));
  std::vector<double> rates = get_current_lrs();
  for (std::size_t group = 0; group < rates.size(); ++group) {
    if (group == base_rates_.size()) {
      base_rates_.push_back(rates[group]);
    }
    rates[group] = base_rates_[group] * factor;
  }
  return rates;
}

}  // namespace detddp
