#pragma once

#include <c10/core/Stream.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "distributed/flat_bucket.h"
#include "distributed/process_group.h"
#include "distributed/topology.h"

namespace detddp::detail {

/// This process's place in the job: its ranks, its devices, and its connections to the others.
class DistContext {
 public:
  /// Every process calls it, with the CPU or with at most one GPU for each of its ranks.
  DistContext(ProcessGroup group, Topology topology, std::vector<c10::Device> devices = {c10::kCPU},
              std::chrono::milliseconds timeout = std::chrono::minutes(1));

  ProcessGroup& process_group() { return group_; }
  const Topology& topology() const { return topology_; }
  Range ranks() const { return topology_.ranks(group_.process()); }
  const std::vector<Range>& own_subtrees() const { return topology_.subtrees(group_.process()); }

  const std::vector<c10::Device>& devices() const { return devices_; }
  /// The one that holds the wrapped modules, and talks to the other processes.
  c10::Device device() const { return devices_.front(); }
  const std::vector<Range>& ranks_by_device() const { return ranks_by_device_; }
  /// Of one of this process's ranks.
  c10::Device device_of(std::int64_t rank) const;
  /// Whether the whole job has one device, so that nothing travels.
  bool is_single_device() const { return group_.alone() && devices_.size() == 1; }
  /// By GPU: the stream on which values travel. There are none if nothing travels between GPUs.
  const std::vector<c10::Stream>& streams() const { return streams_; }

  /// Sums a bucket over two or more processes. Each passes views of the same counts, on `device()`.
  /// On a GPU the work is only queued, after that of the current stream, and all memory must stay
  /// until `synchronize`.
  void all_reduce(SumType type, std::span<BucketView> views);
  /// From here on, the current stream may use the totals. Every process calls it.
  void synchronize();
  /// Makes the current streams wait for what `streams()` have been given.
  void join_streams() const;
  /// Ends all connections. Whoever still waits for this process fails with `reason`.
  void close(const std::string& reason) noexcept;

 private:
  ProcessGroup group_;
  Topology topology_;
  std::vector<c10::Device> devices_;
  std::vector<Range> ranks_by_device_;
  std::vector<c10::Stream> streams_;
  ScratchBuffer packed_;
  ScratchBuffer received_;
  /// Null on CPUs, and in a process that is alone.
  std::unique_ptr<Transport> gpu_transport_;
};

}  // namespace detddp::detail
