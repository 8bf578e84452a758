#pragma once

// An all-reduce that keeps the summation tree, in two rounds.
//
// The bucket is cut into one slice for each process. In the reduce-scatter, every process sends
// each slice's owner that slice of its subtrees' sums, and the owner finishes the tree. In the
// all-gather, the owner sends the result to all. Sums are per element, so the cuts change no bit.
//
// A process sends one value for each whole subtree that it owns. With a power of two replicas in
// each process that is one, and the traffic is a ring all-reduce's.

#include <cstdint>

#include "distributed/flat_bucket.h"
#include "distributed/topology.h"
#include "distributed/transport.h"

namespace detddp::detail {

/// Leaves this process's slice of the total in `bucket.total`, and sets each view's `present`.
/// Which values are missing travels in the same round.
void reduce_scatter(FlatBucket& bucket, const Topology& topology, Transport& transport,
                    ScratchBuffer& scratch);

/// Fills the other processes' slices of `bucket.total`.
void all_gather(const FlatBucket& bucket, Transport& transport);

/// The elements that `process` sends in both rounds, for a bucket of `count`.
std::int64_t elements_sent(const Topology& topology, std::int64_t process, std::int64_t count);

}  // namespace detddp::detail
