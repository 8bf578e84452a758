#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "distributed/nccl_transport.h"
#include "distributed/process_group.h"
#include "distributed/schedule.h"
#include "kernels/cpu/sum.h"

namespace detddp::detail {

/// A run of numbers in a bucket.
struct BucketView {
  std::int64_t count = 0;
  /// The sum over each of this process's subtrees, or null where it is missing.
  std::vector<const std::byte*> subtrees;
  /// Room for the total. It may be one of `subtrees`.
  std::byte* total = nullptr;
  /// Set by the exchange: whether any process had a value, and so whether `total` has one.
  bool present = false;
};

/// One of this process's devices, and its share of the process's ranks.
struct LocalDevice {
  c10::Device device;
  Range ranks;
};

/// Finishes buckets' trees across all processes, by one `Schedule` over Gloo and over NCCL. A
/// process takes part with its first device.
class Exchange {
 public:
  /// Every process calls it, with the CPU or with at most one GPU for each of its ranks.
  Exchange(ProcessGroup& group, Topology processes,
           const std::vector<c10::Device>& devices = {c10::kCPU},
           std::chrono::milliseconds timeout = std::chrono::minutes(1));

  ProcessGroup& process_group() const { return *group_; }
  /// By process.
  const Topology& topology() const { return processes_; }
  /// Whether the job has one device, so that nothing travels.
  bool alone() const { return group_->alone() && local_devices_.size() == 1; }
  const std::vector<LocalDevice>& local_devices() const { return local_devices_; }
  const LocalDevice& local_device_of(std::int64_t rank) const;
  c10::Device device() const { return local_devices_.front().device; }
  /// By GPU: the stream on which values travel. There are none if nothing travels between GPUs.
  const std::vector<c10::Stream>& streams() const { return streams_; }
  const std::vector<Range>& own_subtrees() const { return processes_.subtrees(group_->process()); }

  /// Every process calls this with views of the same counts, which lie on `device()`. On a GPU the
  /// work is only queued, after that on its current stream, and all memory must stay until
  /// `finish`.
  void sum(SumType number, std::span<BucketView> views);
  /// From here on, the current stream may use the totals.
  void finish();
  /// Ends all connections. Whoever still waits for this process fails with `reason`.
  void close(const std::string& reason) noexcept;
  /// Makes the current streams wait for what `streams()` have been given.
  void join_streams() const;

 private:
  struct Share;

  Transfers exchange_of_flags(std::span<const BucketView> views);
  void pack(Share& share);
  Transfers scatter(Share& share);
  void finish_slice(Share& share) const;
  Transfers gather(const Share& share) const;
  void move(const Transfers& on_device, Transfers on_host);

  ProcessGroup* group_;
  Topology processes_;
  /// By process, and one more: the number of its first subtree among the job's.
  std::vector<std::int64_t> first_subtree_{0};
  std::vector<LocalDevice> local_devices_;
  std::vector<c10::Stream> streams_;
  // Kept between buckets, since fresh pages cost more than the sums do.
  at::Tensor packed_;
  at::Tensor received_;
  /// For each of the job's subtrees and each view of the bucket: whether it has a value.
  std::vector<std::uint8_t> present_;
  std::unique_ptr<NcclTransport> nccl_;
};

}  // namespace detddp::detail
