#pragma once

// A bucket is cut into one slice for each process. Every process sends each of its subtrees' sums
// of a slice to the slice's owner, which finishes the tree and sends the result to all. With one
// subtree each, that is a ring all-reduce's traffic.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "distributed/topology.h"

namespace detddp::detail {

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

}  // namespace detddp::detail
