#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "reduce/schedule.h"
#include "reduce/sum_kernel.h"
#include "transport/communicator.h"
#include "transport/nccl_transport.h"

namespace detddp::detail {

/// A run of numbers in a bucket.
struct Piece {
  std::int64_t count = 0;
  /// The sum over each of this process's subtrees, or null where it is missing.
  std::vector<const std::byte*> subtrees;
  /// Room for the total on each of its endpoints. It may be one of `subtrees`.
  std::vector<std::byte*> totals;
  /// Set by the exchange: whether any endpoint had a value, and so whether `totals` have one.
  bool present = false;
};

/// One of this process's devices, and its share of the process's ranks and subtrees.
struct Endpoint {
  c10::Device device;
  Range ranks;
  Range subtrees;
};

/// Finishes buckets' trees across all endpoints, by one `Schedule` over Gloo and over NCCL.
class Exchange {
 public:
  /// Every process calls it, with the CPU or with at most one GPU for each of its ranks.
  Exchange(Communicator& communicator, Topology processes,
           const std::vector<c10::Device>& devices = {c10::kCPU},
           std::chrono::milliseconds timeout = std::chrono::minutes(1));

  Communicator& communicator() const { return *communicator_; }
  /// By process.
  const Topology& topology() const { return processes_; }
  /// Whether the job has one endpoint, so that there is nothing to exchange.
  bool alone() const { return all_.size() == 1; }
  const std::vector<Endpoint>& endpoints() const { return endpoints_; }
  const Endpoint& endpoint_of(std::int64_t rank) const;
  /// Of all its endpoints, in rank order.
  const std::vector<Range>& own_subtrees() const { return own_subtrees_; }

  /// Every process calls this with pieces of the same counts. On GPUs the work is only queued,
  /// after that on their current streams, and all memory must stay until `finish`.
  void sum(Number number, std::span<Piece> pieces);
  void finish();
  /// Ends all connections. Whoever still waits for this process fails with `reason`.
  void close(const std::string& reason) noexcept;

 private:
  struct Share;
  // Kept between buckets, since fresh pages cost more than the sums do.
  struct Scratch {
    at::Tensor packed;
    at::Tensor received;
  };

  Transfers exchange_of_flags(std::span<const Piece> pieces);
  void pack(Share& share);
  Transfers scatter(Share& share);
  void finish_slice(Share& share) const;
  Transfers gather(const Share& share) const;
  void move(std::vector<Transfers> by_endpoint, Transfers on_host);

  Communicator* communicator_;
  Topology processes_;
  /// By process: the numbers of its endpoints.
  std::vector<Range> endpoints_of_;
  Topology all_;
  /// By endpoint, and one more: the number of its first subtree among the job's.
  std::vector<std::int64_t> first_subtree_{0};
  std::vector<Endpoint> endpoints_;
  std::vector<Range> own_subtrees_;
  std::vector<Scratch> scratch_;
  /// For each of the job's subtrees and each piece of the bucket: whether it has a value.
  std::vector<std::uint8_t> present_;
  std::unique_ptr<NcclTransport> nccl_;
};

}  // namespace detddp::detail
