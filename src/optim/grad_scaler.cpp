#include <ATen/ATen.h>
#include <detddp/grad_scaler.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "runtime/runtime.h"
#include "support/error.h"

namespace detddp {
namespace {

// So that the scale and its reciprocal are normal in float32.
constexpr double kLargestScale = 0x1p64;
constexpr double kSmallestScale = 0x1p-24;

}  // namespace

struct GradScaler::State {
  std::shared_ptr<detail::Runtime> job;
  std::shared_ptr<detail::RngRegistry::Entry> entry;
  std::int64_t growth_interval;
  double scale;
  std::int64_t steps_without_overflow = 0;
  std::int64_t skipped_steps = 0;

  // Of the present step.
  std::set<const void*> optimizers;
  std::set<const void*> parameters;
  bool overflowed = false;
};

GradScaler::GradScaler(const Job& job, const GradScalerOptions& options) {
  const std::shared_ptr<detail::Runtime>& runtime = detail::Runtime::of(job);
  runtime->check_caller("GradScaler");
  const double scale = options.init_scale();
  if (int exponent = 0;
      std::frexp(scale, &exponent) != 0.5 || scale < kSmallestScale || scale > kLargestScale) {
    detail::fail("GradScaler: init_scale is ", scale, "; give a power of two from 2^-24 to 2^64");
  }
  detail::check_range("GradScaler: growth_interval", options.growth_interval(), 1, INT64_MAX);
  state_ = std::make_unique<State>(runtime, runtime->rng().add("loss scaler", std::nullopt),
                                   options.growth_interval(), scale);
}

GradScaler::~GradScaler() = default;
GradScaler::GradScaler(GradScaler&&) noexcept = default;
GradScaler& GradScaler::operator=(GradScaler&&) noexcept = default;

const std::string& GradScaler::name() const { return state_->entry->name; }
double GradScaler::get_scale() const { return state_->scale; }
std::int64_t GradScaler::skipped_steps() const { return state_->skipped_steps; }

at::Tensor GradScaler::scale(const at::Tensor& loss) const {
  if (!loss.requires_grad()) {
    return loss;
  }
  at::Tensor wide = loss.to(at::promote_types(loss.scalar_type(), at::kFloat),
                            /*non_blocking=*/false, /*copy=*/true);
  wide.register_hook(
      [scale = state_->scale](const at::Tensor& gradient) { return gradient * scale; });
  return wide;
}

Loss GradScaler::scale(Loss loss) const {
  loss.value = scale(loss.value);
  return loss;
}

bool GradScaler::unscale(torch::optim::Optimizer& optimizer) {
  State& state = *state_;
  state.job->check_caller("GradScaler::unscale");
  if (!state.optimizers.insert(&optimizer).second) {
    detail::fail(
        "GradScaler::unscale was called twice for one optimizer; call update() after each step");
  }
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> finite;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (const at::Tensor& gradient = parameter.grad(); gradient.defined()) {
        const at::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
        if (state.parameters.insert(parameter.unsafeGetTensorImpl()).second) {
          values.mul_(1 / state.scale);
        }
        finite.push_back(values.isfinite().all().to(state.job->dist().device()));
      }
    }
  }
  // One wait for the GPU, and not one for each tensor.
  const bool is_finite = finite.empty() || at::stack(finite).all().item<bool>();
  state.overflowed |= !is_finite;
  return is_finite;
}

void GradScaler::update() {
  State& state = *state_;
  state.job->check_caller("GradScaler::update");
  if (state.optimizers.empty()) {
    detail::fail(
        "GradScaler::update: no gradients were unscaled in this step; write "
        "`if (scaler.unscale(optimizer)) ddp.step(optimizer);` before it");
  }
  state.optimizers.clear();
  state.parameters.clear();
  state.entry->has_advanced = true;
  if (std::exchange(state.overflowed, false)) {
    ++state.skipped_steps;
    state.steps_without_overflow = 0;
    if (state.scale == kSmallestScale) {
      state.job->diagnostics().notify(
          "loss scale",
          "GradScaler: gradients are not finite even at the smallest scale, so steps "
          "are being skipped; look for an overflow or a NaN in the forward pass");
    }
    state.scale = std::max(state.scale / 2, kSmallestScale);
  } else if (++state.steps_without_overflow >= state.growth_interval) {
    state.steps_without_overflow = 0;
    state.scale = std::min(state.scale * 2, kLargestScale);
  }
}

void GradScaler::state_dict(StateDict& state) {
  if (!state_->optimizers.empty()) {
    detail::fail("the GradScaler is in mid-step; call its update() first");
  }
  state.add(state_->scale, "scale")
      .add(state_->steps_without_overflow, "steps without overflow")
      .add(state_->skipped_steps, "skipped steps");
}

}  // namespace detddp
