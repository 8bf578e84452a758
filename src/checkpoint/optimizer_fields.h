#pragma once

// Saves or loads the options and per-parameter state of LibTorch's optimizers, field by field.

#include <string>

#include "checkpoint/archive.h"
#include "optim/optimizer_state.h"

namespace detddp::detail {

/// Loading changes `options` on commit.
void archive_options(Archive& archive, const std::string& key, const OptimizerKind& kind,
                     torch::optim::OptimizerOptions& options);

/// Loading fills `state` at once, with tensors that lie as `parameter` does.
void archive_state(Archive& archive, const std::string& key, const OptimizerKind& kind,
                   torch::optim::OptimizerParamState& state, const at::Tensor& parameter);

}  // namespace detddp::detail
