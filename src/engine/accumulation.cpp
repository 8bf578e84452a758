#include "engine/accumulation.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

namespace detddp::detail {
namespace {

void rescale(const at::Tensor& gradient, double scale) {
  if (scale != 1) {
    (gradient.is_sparse() ? gradient._values() : gradient).mul_(scale);
  }
}

void add_into(at::Tensor& total, at::Tensor term) {
  if (!total.defined()) {
    total = std::move(term);
  } else if (!total.is_sparse()) {
    total.add_(term);
  } else {
    total = term.is_sparse() ? (total + term).coalesce() : term.add_(total);
  }
}

at::Tensor through_hooks(const at::Tensor& parameter, at::Tensor gradient) {
  const auto& hooks = torch::autograd::impl::hooks(parameter);
  for (const auto& hook : hooks) {
    gradient = (*hook)({gradient}).front();
  }
  // What a hook returns may be shared, or have other strides.
  return hooks.empty() || gradient.is_sparse() ? gradient
                                               : at::empty_like(parameter).copy_(gradient);
}

}  // namespace

void Accumulation::add(ReplicatedModule& model, Tensors gradients, double scale) {
  const at::NoGradGuard no_grad;
  auto entry =
      std::ranges::find(models_, &model, [](const auto& pair) { return pair.first.get(); });
  if (entry == models_.end()) {
    entry = models_.emplace(entry, model.shared_from_this(), Tensors(gradients.size()));
  }
  for (std::size_t parameter = 0; parameter < gradients.size(); ++parameter) {
    if (gradients[parameter].defined()) {
      rescale(gradients[parameter], scale);
      add_into(entry->second[parameter], std::move(gradients[parameter]));
    }
  }
}

void Accumulation::write(double scale) && {
  const at::NoGradGuard no_grad;
  for (auto& [model, gradients] : models_) {
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      at::Tensor gradient = std::move(gradients[index]);
      if (!gradient.defined()) {
        continue;
      }
      at::Tensor parameter = model->master().parameters()[index].tensor;
      rescale(gradient, scale);
      if (gradient.dtype() != parameter.dtype()) {
        gradient = gradient.to(parameter.scalar_type());
      }
      if (parameter.requires_grad()) {
        add_into(parameter.mutable_grad(), through_hooks(parameter, std::move(gradient)));
      }
    }
  }
}

}  // namespace detddp::detail
