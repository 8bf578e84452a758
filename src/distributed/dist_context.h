#pragma once

#include <c10/core/Stream.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "distributed/gpu_buckets.h"
#include "distributed/process_group.h"
#include "distributed/topology.h"
#include "distributed/watchdog.h"

namespace detddp::detail {

/// What an error says after a failure in a steady step.
inline constexpr const char* kSteadyJobHasEnded =
    "; processes on GPUs do not wait for each other in a steady step, so the job has ended, and "
    "only with JobOptions::lockstep could it have gone on";

/// This process's place in the job: its ranks, its devices, and its connections to the others.
class DistContext {
 public:
  /// Every process calls it, with the CPU or with at most one GPU for each of its ranks. `hosts`
  /// names each process's.
  DistContext(ProcessGroup group, Topology topology, std::vector<c10::Device> devices = {c10::kCPU},
              std::chrono::milliseconds timeout = std::chrono::minutes(1),
              std::span<const std::string> hosts = {});

  ~DistContext() { stop_watchdog(); }
  DistContext(const DistContext&) = delete;
  DistContext& operator=(const DistContext&) = delete;

  ProcessGroup& process_group() { return group_; }
  const Topology& topology() const { return topology_; }
  Range ranks() const { return topology_.ranks(group_.process()); }
  /// The fewest that make up each device's ranks, in order.
  const std::vector<LocalSubtree>& local_subtrees() const { return local_subtrees_; }

  const std::vector<c10::Device>& devices() const { return devices_; }
  /// The one that holds the wrapped modules, and talks to the other processes.
  c10::Device device() const { return devices_.front(); }
  const std::vector<Range>& ranks_by_device() const { return ranks_by_device_; }
  /// Of one of this process's ranks.
  c10::Device device_of(std::int64_t rank) const;
  /// Whether the whole job has one device, so that nothing travels.
  bool is_single_device() const { return group_.alone() && devices_.size() == 1; }
  /// Whether sums travel between processes over NCCL.
  bool uses_nccl() const { return gpu_transport_ != nullptr; }

  /// Sums buckets over two or more devices. Each process passes views of the same counts, with
  /// totals on `device()`. On CPUs it sets `present`. On GPUs it queues the work on streams of its
  /// own, after that of the current ones, together with `extra`. All memory must then stay until
  /// `join_streams`.
  void all_reduce(std::span<BucketViews> buckets, Transfers extra = {});
  /// Every rank's value, stacked on `device()` for the current stream, over NCCL. `own` are by this
  /// process's ranks, and all values have one shape and dtype.
  at::Tensor all_gather(std::span<const at::Tensor> own);
  /// Makes the current streams wait for the sums. The host does not wait.
  void join_streams() const;

  /// Null unless it `uses_nccl`.
  const std::shared_ptr<Watchdog>& watchdog() const { return watchdog_; }
  /// Throws the fault that the watchdog has seen, if any, which closes the connections.
  void check_watchdog();
  /// Likewise, once all of NCCL's work is done.
  void synchronize();
  /// Whether the last step was steady, so that the hosts may be at different steps.
  bool is_steady() const { return is_steady_; }
  void set_steady(bool on) { is_steady_ = on; }
  /// For a failure that only this process knows of, while the others have gone on. Closes the
  /// connections, and returns `message` with that consequence and the remedy.
  std::string leave_steady_job(const std::string& message);
  /// Before the job's end: lets NCCL's work finish, here and in the other processes.
  void finish_transfers();

  /// Ends all connections. Whoever still waits for this process fails with `reason`.
  void close(const std::string& reason) noexcept;

 private:
  void all_reduce_on_gpus(std::span<BucketViews> buckets, Transfers extra);
  void close_on_fault(void (Watchdog::*check)());
  void stop_watchdog() noexcept;

  ProcessGroup group_;
  Topology topology_;
  std::vector<c10::Device> devices_;
  std::vector<Range> ranks_by_device_;
  std::vector<LocalSubtree> local_subtrees_;
  std::vector<Subgroup> subgroups_;
  std::vector<c10::Stream> streams_;
  ScratchBuffer packed_;
  ScratchBuffer received_;
  /// Null on CPUs, and in a process that is alone.
  std::unique_ptr<NcclTransport> gpu_transport_;
  std::shared_ptr<Watchdog> watchdog_;
  bool is_steady_ = false;
  bool is_closed_ = false;
};

}  // namespace detddp::detail
