#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include <vector>

namespace detddp::detail {

/// What a backward pass from some tensors would reach.
struct GraphSurvey {
  ska::flat_hash_set<const torch::autograd::Node*> nodes;
  std::vector<at::Tensor> leaves;
  /// A custom function may run a backward pass of its own, and reach a leaf a second time.
  bool has_custom_functions = false;
};

GraphSurvey survey_graph(at::TensorList roots);

/// Whether a backward pass from `root` would carry a gradient in float16.
bool has_half_gradients(const at::Tensor& root);

}  // namespace detddp::detail
