#pragma once

#include <torch/nn/module.h>

#include <string>
#include <vector>

#include "checkpoint/archive.h"
#include "engine/replicated_module.h"

namespace detddp::detail {

/// Saves or loads a module's parameters and buffers, behind "name." if there is one. Returns the
/// parameters with their keys. A buffer may change its shape if it has left its first one, or is
/// empty.
std::vector<NamedTensor> archive_weights(Archive& archive, const torch::nn::Module& module,
                                         const std::string& name, const Shapes& first_shapes);

/// The same for what a wrapped module has besides: its streams, gradients and frozen flags. It
/// comes after the weights.
void archive_model(Archive& archive, const std::string& key, ReplicatedModule& model);

}  // namespace detddp::detail
