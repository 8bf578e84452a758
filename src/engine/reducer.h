#pragma once

#include <ATen/core/Tensor.h>

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <vector>

#include "distributed/dist_context.h"
#include "engine/buckets.h"
#include "kernels/tree.h"

namespace detddp::detail {

/// One sum of many dense tensors over all replicas, in three stages that may overlap.
///
/// 1. Each worker, a thread with a run of ranks, adds the subtrees that it owns as they complete.
/// 2. Once every worker has closed a bucket's tensors, any thread adds the process's subtrees.
/// 3. One thread exchanges the buckets with the other processes, in the plan's order.
class Reducer {
 public:
  /// `workers` are consecutive runs of this process's ranks. Ranks outside them are missing. A
  /// rank's values lie on its endpoint's device.
  Reducer(const BucketPlan& plan, DistContext& dist, std::span<const Range> workers);

  /// Stage 1. A worker gives each tensor's values in rank order. Shared memory is never written.
  void add(std::size_t worker, std::size_t tensor, std::int64_t rank, at::Tensor value);
  /// The worker has no more values for this tensor, or for any.
  void close(std::size_t worker, std::size_t tensor);
  void close(std::size_t worker);

  /// Stage 2. Takes buckets, waiting for each to close, until none is left for the taking.
  void sum_locally();

  /// Stage 3. It does stage 2 for the buckets that no other thread has taken.
  void sum_across_processes();

  /// The total on the first endpoint, with memory of its own. Undefined if every rank was missing.
  at::Tensor take(std::size_t tensor);

 private:
  struct Subtree {
    std::vector<Partial<at::Tensor>> partials;
    at::Tensor sum;
  };
  struct Sum {
    std::vector<PartialSums<at::Tensor>> workers;
    std::vector<bool> closed;
    std::size_t open_workers = 0;
    std::vector<Subtree> subtrees;
    at::Tensor total;
    bool present = false;
  };
  struct Progress {
    std::size_t open_segments = 0;
    bool summed = false;
  };

  bool close_locked(std::size_t worker, std::size_t tensor);
  void place(std::size_t tensor);
  void sum_next_bucket(std::unique_lock<std::mutex>& lock);
  void sum_subtrees(const Bucket& bucket);
  void all_reduce_bucket(const Bucket& bucket);

  const BucketPlan* plan_;
  DistContext* dist_;
  std::vector<Sum> sums_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Progress> progress_;
  std::size_t next_bucket_ = 0;
  std::exception_ptr error_;
};

}  // namespace detddp::detail
