#pragma once

// Finishes a bucket's tree across processes. The bucket is cut into one slice for each process.
// Every process sends each of its subtrees' sums of a slice to the slice's owner, which finishes
// the tree and sends the result to all. With one subtree each, that is a ring all-reduce's traffic.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "reduce/sum_kernel.h"
#include "reduce/topology.h"
#include "transport/communicator.h"

namespace detddp::detail {

/// A run of numbers in a bucket.
struct Piece {
  std::int64_t count = 0;
  /// The sum over each of this process's subtrees, or null where it is missing.
  std::vector<const std::byte*> subtrees;
  /// Room for the total. It may be one of `subtrees`.
  std::byte* total = nullptr;
  /// Set by the exchange: whether any process had a value, and so whether `total` has one.
  bool present = false;
};

/// One transfer of the first phase: a slice of one subtree's sum, between `peer` and this process.
struct SliceTransfer {
  std::int64_t peer;
  std::size_t subtree;
  Range slice;
};

/// What one process sends and receives for a bucket of `count` numbers.
struct Schedule {
  Schedule(const Topology& topology, std::int64_t process, std::int64_t count);

  /// The numbers that it sends in both phases.
  std::int64_t numbers_sent() const;

  std::vector<Range> slices;
  Range own_slice;
  std::vector<SliceTransfer> sends;
  std::vector<SliceTransfer> receives;
};

class Exchange {
 public:
  Exchange(Communicator& communicator, Topology topology);

  Communicator& communicator() const { return *communicator_; }
  const Topology& topology() const { return topology_; }
  const std::vector<Range>& own_subtrees() const {
    return topology_.subtrees(communicator_->process());
  }

  /// Every process calls this with pieces of the same counts.
  void sum(Number number, std::span<Piece> pieces);

 private:
  struct Bucket;

  void pack(Bucket& bucket);
  void scatter(Bucket& bucket);
  void finish_slice(Bucket& bucket) const;
  void gather(const Bucket& bucket);

  Communicator* communicator_;
  Topology topology_;
  // Kept between buckets, since fresh pages cost more than the sums do.
  std::vector<std::byte> packed_;
  std::vector<std::byte> received_;
};

}  // namespace detddp::detail
