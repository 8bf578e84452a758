#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <vector>

namespace detddp::detail {

/// What a backward pass from some tensors would reach.
struct GraphSurvey {
  ska::flat_hash_set<torch::autograd::Node*> nodes;
  std::vector<at::Tensor> leaves;
  /// A custom function may run a backward pass of its own, and reach a leaf a second time.
  torch::autograd::edge_list custom_functions;
};

/// It does not go past the tensors `ends`.
GraphSurvey survey_graph(at::TensorList roots, at::TensorList ends = {});

/// Tells the nodes that this thread makes from now on from all others.
struct GraphStart {
  std::uint64_t thread = at::RecordFunction::currentThreadId();
  std::uint64_t sequence_nr = at::sequence_number::peek();
};

/// Autograd orders nodes, and so the terms of a gradient, by numbers that each thread counts for
/// itself. The number of a stored view's node thus depends on the layout. This makes the views of
/// `graph.leaves` from before `start` run as soon as they can, as if taken at their first use.
/// `with_rebuilt` includes those whose node autograd has made anew since, after a write to the
/// leaf.
void order_stored_views(const GraphSurvey& graph, GraphStart start, bool with_rebuilt = false);

/// A backward pass that reaches no leaves but `graph.leaves`. It runs every custom function, since
/// one that recomputes a block has that block's leaves out of sight.
void backward_into(const GraphSurvey& graph, at::TensorList roots, at::TensorList seeds,
                   bool keep_graph);

/// Whether a backward pass from `root` would carry a gradient in float16.
bool has_half_gradients(const at::Tensor& root);

inline bool is_trainable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad();
}

}  // namespace detddp::detail
