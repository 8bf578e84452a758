#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <span>
#include <string>

#include "engine/reducer.h"

namespace detddp::detail {

/// All-reduces the buckets of reducers that have started one step. Every process makes the same
/// calls. If one fails, it closes the job's connections.
class ReducerSet {
 public:
  ReducerSet(DistContext& dist, c10::SmallVector<Reducer*, 2> reducers)
      : dist_(&dist), reducers_(std::move(reducers)) {}

  /// Each bucket as soon as it is ready, up to `BucketPlan::overlapped`.
  void send_overlapped();
  /// Finishes stage 2 of the other buckets, after which `missing` is known.
  void sum_rest();
  /// The other buckets, together with `extra`. The current stream may then use the totals.
  void send_rest(Transfers extra = {});

  /// Over NCCL a missing value travels like any other, so the hosts must tell each other which
  /// tensors they lack. This process's list is empty if it lacks none, and then needs no other.
  std::string missing() const;
  void merge_missing(std::span<const std::string> by_process);
  /// That exchange, over Gloo. With `waits`, the host first sees NCCL succeed.
  void agree_on_missing(bool waits);

  void all_reduce(bool waits = true) {
    send_overlapped();
    send_rest();
    agree_on_missing(waits);
  }

 private:
  bool is_empty() const;
  void attempt(c10::function_ref<void()> work) const;

  DistContext* dist_;
  c10::SmallVector<Reducer*, 2> reducers_;
};

}  // namespace detddp::detail
