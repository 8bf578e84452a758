#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <array>
#include <optional>
#include <vector>

#include "kernels/cpu/update.h"

namespace detddp::detail {

/// One parameter's part of a step. All tensors have its device, dtype and strides, and are dense.
struct Update {
  UpdateRule rule;
  at::Tensor weight;
  at::Tensor gradient;
  /// The optimizer's own, in the order of `UpdateArrays`. Undefined where the rule keeps none.
  std::array<at::Tensor, 3> state;
};

/// Makes the optimizer's state ready for a step, counts the step, and returns the work. Returns
/// nothing, and changes nothing, if the optimizer or a tensor has no fused form.
std::optional<std::vector<Update>> plan_updates(torch::optim::Optimizer& optimizer);

}  // namespace detddp::detail
