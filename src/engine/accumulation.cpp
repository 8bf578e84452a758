#include "engine/accumulation.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <utility>

namespace detddp::detail {

void scale_gradient(const at::Tensor& gradient, double scale) {
  if (scale != 1) {
    (gradient.is_sparse() ? gradient._values() : gradient).mul_(scale);
  }
}

void add_gradient(at::Tensor& total, at::Tensor term) {
  if (!total.defined()) {
    total = std::move(term);
  } else if (!total.is_sparse()) {
    total.add_(term);
  } else {
    total = term.is_sparse() ? (total + term).coalesce() : term.add_(total);
  }
}

void Accumulation::add(ModuleGradients step, double scale) {
  auto total = std::ranges::find(modules, step.originals, &ModuleGradients::originals);
  if (total == modules.end()) {
    total = modules.insert(total, {step.originals, Tensors(step.gradients.size())});
  }
  for (std::size_t parameter = 0; parameter < step.gradients.size(); ++parameter) {
    if (at::Tensor& gradient = step.gradients[parameter]; gradient.defined()) {
      scale_gradient(gradient, scale);
      add_gradient(total->gradients[parameter], std::move(gradient));
    }
  }
}

}  // namespace detddp::detail
