#pragma once

#include <c10/util/FunctionRef.h>
#include <detddp/detail/tensor_lists.h>

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "kernels/tree.h"
#include "runtime/runtime.h"

namespace detddp::detail {

/// Where the replicas of one pass wait for each other, each on its own thread.
///
/// It goes in rounds. Once all of a process's replicas have stopped, at a layer or at their end,
/// the processes exchange where each is. If all are at one layer they go on. Anything else ends
/// the meeting, in every process at once, so nobody waits for a replica that will not come.
class ReplicaGroup {
 public:
  using Combine = c10::function_ref<Tensors(std::span<Partial<at::Tensor>> values)>;

  /// `ranks` are this process's replicas that have samples. The job's `threads` compute at once.
  ReplicaGroup(Runtime& job, Range ranks);

  /// Waits for a turn to compute.
  void enter();
  /// Gives up the turn until every replica has brought its value to the same `place`. Returns
  /// `combine` of the values in rank order, which all share. Throws if the meeting ends instead.
  Tensors meet(std::int64_t rank, std::string place, at::Tensor value, Combine combine);
  /// Returns false if the meeting was already over, so that a failure is only its consequence.
  bool leave(std::int64_t rank, bool failed);

  /// Attends the rounds for a process that has no samples.
  void stand_by();

  /// Afterwards: throws if replicas went to different places, or a process was lost.
  void rethrow_error() const;

 private:
  enum class State : std::uint8_t { Running, Waiting, Done, Failed };
  struct Stop {
    std::int64_t rank = 0;
    State state = State::Running;
    std::string place;
    at::Tensor value;
  };

  void arrive(Stop stop, Combine combine);
  void hold_round(Combine combine);
  void give_up();
  std::vector<Stop> exchange_stops();

  Runtime* job_;
  Range ranks_;

  std::mutex mutex_;
  std::condition_variable round_held_;
  std::condition_variable turn_free_;
  std::int64_t free_turns_;
  std::vector<Stop> stops_;
  std::int64_t stopped_ = 0;
  std::uint64_t rounds_ = 0;
  Tensors result_;
  bool over_ = false;
  std::exception_ptr error_;
};

}  // namespace detddp::detail
