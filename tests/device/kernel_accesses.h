#pragma once

// The memory that each of detddp's kernels uses.

#include "device/timeline.h"
#include "kernels/gpu_kernels.h"

namespace detddp::test {

struct KernelAccesses {
  template <typename T>
  void read(const T* data, std::uint64_t count) const {
    Timeline::instance().access(stream, data, count * sizeof(T), /*writes=*/false);
  }
  template <typename T>
  void write(T* data, std::uint64_t count) const {
    Timeline::instance().access(stream, data, data != nullptr ? count * sizeof(T) : 0,
                                /*writes=*/true);
  }

  template <typename Distribution>
  void operator()(const detail::FillKernel<Distribution>& body) const {
    write(body.out, body.count);
  }
  template <typename Scalar>
  void operator()(const detail::MaskKernel<Scalar>& body) const {
    read(body.in, body.count);
    body.draws ? write(body.keep, body.count) : read(body.keep, body.count);
    write(body.out, body.count);
  }
  template <typename T>
  void operator()(const detail::SumKernel<T>& body) const {
    std::for_each_n(body.operands.begin(), body.operand_count,
                    [&](const T* operand) { read(operand, body.count); });
    write(body.out, body.count);
  }
  template <typename Task>
  void operator()(const detail::ForeachKernel<Task>& body) const {
    std::for_each_n(body.tasks.begin(), body.size, *this);
  }

  void operator()(const detail::CopyTask& task) const {
    read(task.from, task.size);
    write(task.to, task.size);
  }
  void operator()(const detail::ChangeTask& task) const {
    read(task.before, task.size);
    read(task.after, task.size);
    write(task.weight, 1);
  }
  void operator()(const detail::WeighTask& task) const {
    with_type(task.type,
              [&]<typename T>(T) { read(static_cast<const T*>(task.values), task.count); });
    read(task.weight, 1);
    write(task.out, task.count);
  }
  void operator()(const detail::MeanTask& task) const {
    read(task.sums, task.count);
    read(task.weight, 1);
    with_type(task.type, [&]<typename T>(T) {
      read(static_cast<const T*>(task.old), task.count);
      write(static_cast<T*>(task.out), task.count);
    });
  }
  void operator()(const detail::MergeMomentsTask& task) const {
    read(task.right, 3 * task.channels);
    write(task.left, 3 * task.channels);
  }
  template <typename Task>
    requires requires(Task task) { task.arrays; }
  void operator()(const Task& task) const {
    const auto& arrays = task.arrays;
    read(arrays.gradient, arrays.count);
    for (auto* written : {arrays.weight, arrays.first, arrays.second, arrays.largest_second}) {
      write(written, arrays.count);
    }
  }

  c10::Stream stream;
};

}  // namespace detddp::test
