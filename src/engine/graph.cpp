#include "engine/graph.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <string_view>
#include <typeinfo>

namespace detddp::detail {

GraphSurvey survey_graph(at::TensorList roots) {
  using torch::autograd::AccumulateGrad;
  using torch::autograd::Node;

  GraphSurvey survey;
  std::vector<const Node*> pending;
  const auto reach = [&](const Node* node) {
    if (node != nullptr && survey.nodes.insert(node).second) {
      pending.push_back(node);
    }
  };
  // These keep the node of a root that is itself a leaf alive.
  std::vector<torch::autograd::Edge> edges;
  for (const at::Tensor& root : roots) {
    reach(edges.emplace_back(torch::autograd::impl::gradient_edge(root)).function.get());
  }

  while (!pending.empty()) {
    const Node& node = *pending.back();
    pending.pop_back();
    if (node.num_outputs() == 0) {
      if (const auto* accumulator = dynamic_cast<const AccumulateGrad*>(&node)) {
        survey.leaves.push_back(accumulator->variable);
      }
      continue;
    }
    // CppNode is a template, so it has no one type to compare with.
    survey.has_custom_functions |=
        std::string_view(typeid(node).name()).starts_with("N5torch8autograd7CppNode");
    for (const torch::autograd::Edge& edge : node.next_edges()) {
      reach(edge.function.get());
    }
  }
  return survey;
}

bool has_half_gradients(const at::Tensor& root) {
  if (!root.defined() || root.grad_fn() == nullptr) {
    return root.defined() && root.scalar_type() == at::kHalf;
  }
  return std::ranges::any_of(survey_graph(root).nodes, [](const torch::autograd::Node* node) {
    for (std::uint32_t input = 0; input < node->num_inputs(); ++input) {
      if (node->input_metadata(input).dtype() == at::kHalf) {
        return true;
      }
    }
    return false;
  });
}

}  // namespace detddp::detail
