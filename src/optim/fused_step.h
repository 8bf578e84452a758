#pragma once

#include <torch/optim/optimizer.h>

#include "runtime/worker_pool.h"

namespace detddp::detail {

/// One step of stock SGD, Adam or AdamW, in one pass over memory: on the job's threads, or in a few
/// launches on a GPU. Any other optimizer takes its own `step()`.
void fused_step(WorkerPool& workers, torch::optim::Optimizer& optimizer);

}  // namespace detddp::detail
