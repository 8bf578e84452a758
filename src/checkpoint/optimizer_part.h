#pragma once

#include <torch/optim/optimizer.h>

#include <map>
#include <string>

#include "checkpoint/archive.h"

namespace detddp::detail {

/// The keys of the checkpoint's weights, by tensor.
using WeightNames = std::map<const void*, std::string>;

/// Saves or loads an optimizer's options and state, under keys that start with `prefix`.
void archive_optimizer(Archive& archive, const std::string& prefix,
                       torch::optim::Optimizer& optimizer, const WeightNames& names);

}  // namespace detddp::detail
