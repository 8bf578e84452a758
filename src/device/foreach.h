#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "device/accelerator.h"

namespace detddp::detail {

/// Runs tasks in any order. On a GPU they are queued on the current stream, in few launches.
template <typename Task>
void run_tasks(c10::Device device, const std::vector<Task>& tasks) {
  if (device.is_cpu()) {
    for (const Task& task : tasks) {
      for (std::uint64_t item = 0; item < task.items(); ++item) {
        task(item);
      }
    }
    return;
  }
  for (auto task = tasks.begin(); task != tasks.end();) {
    ForeachKernel<Task> kernel{};
    while (task != tasks.end() && kernel.size < kernel.kCapacity) {
      kernel.add(*task++);
    }
    if (kernel.count > 0) {
      accelerator()->launch(device, kernel);
    }
  }
}

struct TensorCopy {
  at::Tensor from;
  at::Tensor to;
};

/// `to.copy_(from)` for each in turn, with no change to autograd's state. Those that need no
/// conversion share launches.
void copy_tensors(std::span<const TensorCopy> copies);

}  // namespace detddp::detail
