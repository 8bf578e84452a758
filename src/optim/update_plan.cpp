#include "optim/update_plan.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/flat_hash_map.h>
#include <torch/optim.h>

#include <algorithm>
#include <cmath>
#include <typeinfo>

#include "device/accelerator.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

namespace optim = torch::optim;

// The C library's pow may differ by an ulp between versions.
double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    result *= exponent % 2 != 0 ? base : 1;
  }
  return result;
}

bool has_fused_form(const at::Tensor& weight) {
  const at::Tensor& gradient = weight.grad();
  const at::ScalarType type = weight.scalar_type();
  return !gradient.defined() ||
         ((type == at::kFloat || type == at::kDouble || type == at::kHalf ||
           type == at::kBFloat16) &&
          (weight.is_cpu() || is_gpu(weight.device().type())) && weight.layout() == at::kStrided &&
          weight.is_non_overlapping_and_dense() && gradient.layout() == at::kStrided &&
          gradient.sizes() == weight.sizes());
}

bool lies_like(const at::Tensor& tensor, const at::Tensor& weight) {
  return tensor.dtype() == weight.dtype() && tensor.device() == weight.device() &&
         same_strides(tensor, weight) && !tensor.is_neg() && !tensor._is_zerotensor();
}

// State may be new, or date from before the weight got another dtype or other strides.
const at::Tensor& ready(at::Tensor& state, const at::Tensor& weight) {
  if (!state.defined()) {
    state = at::zeros_like(weight);
  } else if (state.sizes() != weight.sizes()) {
    fail("DetDDP::step: the optimizer holds state of shape ", state.sizes(), " for a parameter of ",
         "shape ", weight.sizes(), "; make a new optimizer after you resize a parameter");
  } else if (!lies_like(state, weight)) {
    state = at::empty_like(weight).copy_(state);
  }
  return state;
}

template <typename State>
State& state_of(optim::Optimizer& optimizer, const at::Tensor& weight) {
  auto& state = optimizer.state()[weight.unsafeGetTensorImpl()];
  if (!state) {
    state = std::make_unique<State>();
  }
  return dynamic_cast<State&>(*state);
}

void plan_sgd(optim::Optimizer& optimizer, const optim::OptimizerOptions& any, Update& update) {
  const auto& options = dynamic_cast<const optim::SGDOptions&>(any);
  bool first_step = false;
  if (options.momentum() != 0) {
    auto& velocity = state_of<optim::SGDParamState>(optimizer, update.weight).momentum_buffer();
    first_step = !velocity.defined();
    update.state[0] = ready(velocity, update.weight);
  }
  update.rule = SgdRule{.rate = options.lr(),
                        .decay = options.weight_decay(),
                        .momentum = options.momentum(),
                        .dampening = options.dampening(),
                        .nesterov = options.nesterov(),
                        .first_step = first_step};
}

template <typename Options, typename State>
void plan_adam(optim::Optimizer& optimizer, const optim::OptimizerOptions& any, Update& update) {
  constexpr bool kDecoupled = std::is_same_v<Options, optim::AdamWOptions>;
  const auto& options = dynamic_cast<const Options&>(any);
  auto& state = state_of<State>(optimizer, update.weight);
  update.state[0] = ready(state.exp_avg(), update.weight);
  update.state[1] = ready(state.exp_avg_sq(), update.weight);
  if (options.amsgrad()) {
    update.state[2] = ready(state.max_exp_avg_sq(), update.weight);
  }
  const std::int64_t step = ++state.step();
  const auto [beta1, beta2] = options.betas();
  update.rule = AdamRule{.step_size = options.lr() / (1 - power(beta1, step)),
                         .decay = kDecoupled ? 0 : options.weight_decay(),
                         .shrink = kDecoupled ? 1 - (options.lr() * options.weight_decay()) : 1,
                         .beta1 = beta1,
                         .beta2 = beta2,
                         .unbias = 1 / std::sqrt(1 - power(beta2, step)),
                         .eps = options.eps()};
}

// By exact type: a derived class may have a step() of its own.
auto* planner_for(const std::type_info& type) {
  using Planner = decltype(&plan_sgd);
  if (type == typeid(optim::Adam)) {
    return Planner{plan_adam<optim::AdamOptions, optim::AdamParamState>};
  }
  if (type == typeid(optim::AdamW)) {
    return Planner{plan_adam<optim::AdamWOptions, optim::AdamWParamState>};
  }
  return type == typeid(optim::SGD) ? plan_sgd : Planner{};
}

}  // namespace

std::optional<std::vector<Update>> plan_updates(optim::Optimizer& optimizer) {
  auto* const plan = planner_for(typeid(optimizer));
  const auto is_fusable = [](const optim::OptimizerParamGroup& group) {
    return std::ranges::all_of(group.params(), has_fused_form);
  };
  if (plan == nullptr || !std::ranges::all_of(optimizer.param_groups(), is_fusable)) {
    return std::nullopt;
  }

  std::vector<Update> updates;
  ska::flat_hash_set<const void*> seen;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      const at::Tensor& gradient = weight.grad();
      // Module::parameters() lists a tied weight twice.
      if (gradient.defined() && seen.insert(weight.unsafeGetTensorImpl()).second) {
        Update& update = updates.emplace_back();
        update.weight = weight;
        update.gradient =
            lies_like(gradient, weight) ? gradient : at::empty_like(weight).copy_(gradient);
        plan(optimizer, group.options(), update);
      }
    }
  }
  return updates;
}

}  // namespace detddp::detail
