#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <vector>

namespace detddp::detail {

/// What a backward pass from some tensors would reach.
struct GraphSurvey {
  ska::flat_hash_set<const void*> nodes;
  std::vector<at::Tensor> leaves;
  /// A custom function may run a backward pass of its own, and reach a leaf a second time.
  bool has_custom_functions = false;
};

GraphSurvey survey_graph(at::TensorList roots);

}  // namespace detddp::detail
