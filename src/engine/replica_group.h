#pragma once

#include <c10/util/FunctionRef.h>
#include <detddp/detail/nested.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "distributed/dist_context.h"
#include "kernels/tree.h"
#include "trace/hasher.h"

namespace detddp::detail {

/// Collectives between the replicas of one step, for synchronised batchnorm and gathers. Each
/// replica has a thread, and gives up its permit to compute while it waits.
///
/// It goes in rounds. Once all of a process's replicas have arrived, at a collective or at their
/// end, the processes exchange where each is. If all are at one collective they go on. Anything
/// else closes the group, in every process at once, so nobody waits for a replica that will not
/// come. In a steady step only the values travel, over NCCL, and the processes compare afterwards.
class ReplicaGroup {
 public:
  using Combine = c10::function_ref<Tensors(std::span<Partial<at::Tensor>> values)>;

  /// `ranks` are this process's replicas that have samples. `permits` of them compute at once.
  ReplicaGroup(DistContext& dist, Range ranks, std::int64_t permits,
               std::chrono::milliseconds timeout);

  /// Waits for a permit.
  void enter();
  /// Waits until every replica has brought its value to the collective of this `name`. Returns
  /// `combine` of the values in rank order, which all share. Throws if the group closes instead.
  Tensors all_gather(std::int64_t rank, std::string name, at::Tensor value, Combine combine);
  /// Returns false if the group was already closed, so that a failure is only a consequence.
  bool leave(std::int64_t rank, bool failed);

  /// Takes part in the rounds for a process that has no samples.
  void join_without_replicas();

  /// Afterwards: throws if replicas made different collectives, or a process was lost.
  void rethrow_error() const;
  /// Whether in each round all values were on GPUs and of one shape, as a steady step needs.
  bool is_regular() const { return is_regular_; }
  /// Of the rounds' names and shapes.
  std::string digest() const { return rounds_seen_.hex().substr(0, 12); }

 private:
  enum class State : std::uint8_t { Running, Waiting, Done, Failed };
  struct Arrival {
    std::int64_t rank = 0;
    State state = State::Running;
    std::string name;
    at::Tensor value;
  };

  void arrive(Arrival arrival, Combine combine);
  void run_round(Combine combine);
  void time_out();
  std::vector<Arrival> exchange_arrivals();
  std::vector<Partial<at::Tensor>> gather_values(std::vector<Arrival> arrivals);

  DistContext* dist_;
  Range ranks_;
  std::chrono::milliseconds timeout_;

  std::mutex mutex_;
  std::condition_variable round_done_;
  std::condition_variable permit_free_;
  std::int64_t permits_;
  std::vector<Arrival> arrivals_;
  std::int64_t arrived_ = 0;
  std::uint64_t rounds_ = 0;
  Hasher rounds_seen_;
  bool is_regular_ = true;
  Tensors result_;
  bool closed_ = false;
  std::exception_ptr error_;
};

}  // namespace detddp::detail
