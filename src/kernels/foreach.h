#pragma once

// One launch for many tensors, like LibTorch's foreach operators. A task is one tensor's part: it
// has `items()`, and its call handles the item of that index. The tasks travel as the kernel's
// argument, so nothing is uploaded first.

#include <c10/macros/Macros.h>

#include <array>
#include <cstdint>
#include <type_traits>

namespace detddp::detail {

/// Half precision is computed in float32, and rounded once.
template <typename Scalar>
using RealFor = std::conditional_t<std::is_same_v<Scalar, double>, double, float>;

/// A thread takes the items `thread`, `thread + threads`, and so on.
struct GridPlace {
  std::uint64_t thread;
  std::uint64_t threads;
};

template <typename Task>
struct ForeachKernel {
  /// Every CUDA driver takes 4 KiB of arguments.
  static constexpr int kCapacity = 4000 / (sizeof(Task) + sizeof(std::uint64_t));

  void add(const Task& task) {
    tasks.at(size) = task;
    starts.at(size++) = count;
    count += task.items();
  }

  C10_HOST_DEVICE void operator()(GridPlace place) const {
    int task = 0;
    for (std::uint64_t index = place.thread; index < count; index += place.threads) {
      for (int after = size; after - task > 1;) {
        const int middle = (task + after) / 2;
        (starts[middle] <= index ? task : after) = middle;
      }
      tasks[task](index - starts[task]);
    }
  }

  std::array<Task, kCapacity> tasks;
  /// By task: the number of items before it.
  std::array<std::uint64_t, kCapacity> starts;
  int size;
  std::uint64_t count;
};

}  // namespace detddp::detail
