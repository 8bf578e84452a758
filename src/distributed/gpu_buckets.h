#pragma once

// Sums buckets over GPUs. Each GPU packs a bucket into one flat array, with -0 for a missing value:
// that is the identity of addition, so no host needs to know what the others lack.
//
// Inside a process, the arrays reach the first GPU by peer copies along the tree. NCCL is kept out
// of that: it starts a group's GPUs one by one, and an allocation on another thread in between can
// deadlock with it. Between processes, the sum is the reduce-scatter and all-gather of
// collectives.h, in two NCCL groups.

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <vector>

#include "distributed/flat_bucket.h"
#include "distributed/topology.h"
#include "distributed/transport.h"

namespace detddp::detail {

/// Each view starts at a multiple of this many elements, which a GPU loads at once.
inline constexpr std::int64_t kViewAlignment = 4;

constexpr std::int64_t padded(std::int64_t count, std::int64_t unit = kViewAlignment) {
  return (count + unit - 1) / unit * unit;
}

/// A subtree whose ranks are all on one of this process's devices.
struct LocalSubtree {
  Range ranks;
  c10::Device device;
};

/// Processes that sum among themselves.
struct Subgroup {
  std::vector<std::int64_t> processes;
  /// This process's place among them.
  std::int64_t own;
  Topology topology;
};

/// Usually one, of all processes. If each of several hosts has as many consecutive processes, whose
/// ranks are a whole subtree, there are two: this host's processes, and those in this one's place
/// on every host. Only one sum for each host then crosses the network. `hosts` is by process.
std::vector<Subgroup> plan_subgroups(const Topology& topology, std::int64_t process,
                                     std::span<const std::string> hosts);

struct GpuBucket {
  /// Sums the views over this process's GPUs, on their current streams. `local` are the subtrees of
  /// the views, and `own` those that they make up.
  static GpuBucket pack(const BucketViews& bucket, std::span<const LocalSubtree> local,
                        std::span<const Range> own, std::int64_t processes);
  /// Copies the total to every view.
  void unpack(const BucketViews& bucket) const;

  SumType type;
  /// By subtree of this process, on its first GPU. The first becomes the total.
  std::vector<at::Tensor> subtrees;
};

/// All the buckets share two NCCL groups for each subgroup. `extra` joins the last of those.
void all_reduce(std::span<const GpuBucket> buckets, std::span<const Subgroup> subgroups,
                Transport& transport, Transfers extra = {});

}  // namespace detddp::detail
