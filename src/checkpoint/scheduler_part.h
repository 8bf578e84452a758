#pragma once

// Saves or loads what LibTorch's schedulers hide. The rates themselves are the optimizer's.

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <detddp/state_dict.h>

namespace detddp::detail {

void add_scheduler(StateDict& state, torch::optim::LRScheduler& scheduler);
void add_scheduler(StateDict& state, torch::optim::ReduceLROnPlateauScheduler& scheduler);

}  // namespace detddp::detail
