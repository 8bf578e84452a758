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
  /// Makes the current streams wait for the sums. The host does not wait.
  void join_streams() const;

  /// Null unless it `uses_nccl`.
  const std::shared_ptr<Watchdog>& watchdog() const { return watchdog_; }
  /// Throws the fault that the watchdog has seen, if any, which closes the connections.
  void check_watchdog();
  /// Likewise, once all of NCCL's work is done.
  void synchronize();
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
};

}  // namespace detddp::detail
