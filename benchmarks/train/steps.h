#pragma once

// One training step on data in memory, in plain LibTorch and under detddp.

#include <detddp/detddp.h>

#include <functional>

#include "train/workloads.h"

namespace bench {

struct Stepper {
  /// Takes the next batch, and returns its loss.
  std::function<torch::Tensor()> step;
  std::int64_t samples;
};

/// With several shards, this is ordinary gradient accumulation. On a GPU it sets the kernels that a
/// `Job` would, for the rest of the process.
Stepper plain_stepper(const Workload& workload, std::int64_t shards, c10::Device device);

Stepper detddp_stepper(const Workload& workload, const detddp::Job& job);

}  // namespace bench
