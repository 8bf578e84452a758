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
  torch::autograd::edge_list custom_functions;
};

GraphSurvey survey_graph(at::TensorList roots);

/// A backward pass that reaches no leaves but `graph.leaves`. It runs every custom function, since
/// one that recomputes a block has that block's leaves out of sight.
void backward_into(const GraphSurvey& graph, at::TensorList roots, at::TensorList seeds,
                   bool keep_graph);

/// Whether a backward pass from `root` would carry a gradient in float16.
bool has_half_gradients(const at::Tensor& root);

}  // namespace detddp::detail
