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

/// Sums a list of dense tensors over all replicas, step after step. It plans its buckets once, and
/// again only when the tensors change. A step has three stages, which may overlap:
///
/// 1. Each worker adds the subtrees that lie in its range of ranks, as they complete.
/// 2. Once every worker has marked a bucket's tensors ready, any thread adds the workers' sums.
/// 3. One thread all-reduces the buckets with the other devices, in the plan's order. That is
///    `ReducerSet`'s work.
class Reducer {
 public:
  Reducer(DistContext& dist, std::int64_t bucket_bytes)
      : dist_(&dist), bucket_bytes_(bucket_bytes), plan_({}, bucket_bytes, false) {}

  /// Starts a step. `workers` are consecutive ranges of this process's ranks, and ranks outside
  /// them are missing. A rank's values are on its own device.
  void start(std::vector<TensorSpec> specs, std::span<const Range> workers);
  const BucketPlan& plan() const { return plan_; }

  /// Stage 1. A worker gives each tensor's values in rank order. Shared memory is never written.
  void add(std::size_t worker, std::size_t tensor, std::int64_t rank, at::Tensor value);
  /// The worker has no more values for this tensor, or for any.
  void mark_ready(std::size_t worker, std::size_t tensor);
  void mark_all_ready(std::size_t worker);

  /// Stage 2. Takes one bucket after another, and waits for each to be ready, until none is left.
  void sum_locally();

  /// For stage 3, in the plan's order. Returns once the bucket has been through stage 2, which it
  /// does itself if no other thread has taken it.
  void wait_for(std::size_t bucket);
  BucketViews views_of(std::size_t bucket) const;
  /// Whether the tensor has a value: after stage 2 in this process, and after stage 3 in any.
  bool& is_present(std::size_t tensor) { return sums_[tensor].present; }

  /// The total on the first device, with memory of its own. Undefined if every rank was missing.
  at::Tensor take(std::size_t tensor);
  /// Frees what is left of the step.
  void clear();

 private:
  struct Subtree {
    std::vector<Partial<at::Tensor>> partials;
    at::Tensor sum;
  };
  struct Sum {
    std::vector<PartialSums<at::Tensor>> workers;
    std::vector<bool> ready;
    std::size_t pending_workers = 0;
    std::vector<Subtree> subtrees;
    at::Tensor total;
    bool present = false;
  };
  struct Progress {
    std::size_t pending_segments = 0;
    bool summed = false;
  };

  bool mark_ready_locked(std::size_t worker, std::size_t tensor);
  void place(std::size_t tensor);
  void sum_next_bucket(std::unique_lock<std::mutex>& lock);
  void sum_subtrees(const Bucket& bucket);

  DistContext* dist_;
  std::int64_t bucket_bytes_;
  BucketPlan plan_;
  std::vector<Sum> sums_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Progress> progress_;
  std::size_t next_bucket_ = 0;
  std::exception_ptr error_;
};

}  // namespace detddp::detail
