#include "distributed/collectives.h"

#include <algorithm>
#include <utility>

namespace detddp::detail {
namespace {

Range slice_of(std::int64_t process, std::int64_t processes, std::int64_t count) {
  return Range{0, count}.part(process, processes);
}

// One subtree's sum over this process's slice, and for each view whether it has a value.
struct SubtreeSlice {
  std::int64_t rank;
  const std::byte* values;
  const std::uint8_t* present;
};

void finish_tree(FlatBucket& bucket, Range slice, std::span<const SubtreeSlice> subtrees) {
  std::vector<Operand> operands;
  std::int64_t start = 0;
  for (std::size_t index = 0; index < bucket.views.size(); ++index) {
    BucketView& view = bucket.views[index];
    const Range shared{std::clamp(start, slice.begin, slice.end),
                       std::clamp(start + view.count, slice.begin, slice.end)};
    start += view.count;

    operands.clear();
    for (const SubtreeSlice& subtree : subtrees) {
      if (subtree.present[index] != 0) {
        operands.push_back(
            {subtree.rank, subtree.values + bucket.bytes(shared.begin - slice.begin)});
      }
    }
    view.present = !operands.empty();
    if (view.present) {
      sum_in_order(bucket.type, operands, shared.size(), bucket.cut(bucket.total, shared).data());
    }
  }
}

}  // namespace

void reduce_scatter(FlatBucket& bucket, const Topology& topology, Transport& transport,
                    ScratchBuffer& scratch) {
  const std::int64_t self = transport.process();
  const Range own_slice = slice_of(self, topology.size(), bucket.count);
  const std::int64_t slice_bytes = bucket.bytes(own_slice.size());
  const std::size_t views = bucket.views.size();

  std::vector<std::uint8_t> own_flags;
  for (std::size_t subtree = 0; subtree < bucket.subtrees.size(); ++subtree) {
    for (const BucketView& view : bucket.views) {
      own_flags.push_back(view.subtrees[subtree] != nullptr ? 1 : 0);
    }
  }
  const std::int64_t foreign = topology.subtree_count() - std::ssize(bucket.subtrees);
  std::vector<std::uint8_t> foreign_flags(foreign * views);
  std::uint8_t* next_flags = foreign_flags.data();
  std::byte* next_values = scratch.reserve(foreign * slice_bytes);

  Transfers transfers;
  std::vector<SubtreeSlice> subtrees;
  for (std::int64_t peer = 0; peer < topology.size(); ++peer) {
    const std::vector<Range>& theirs = topology.subtrees(peer);
    if (peer == self) {
      for (std::size_t index = 0; index < theirs.size(); ++index) {
        subtrees.push_back({theirs[index].begin,
                            bucket.cut(bucket.subtrees[index], own_slice).data(),
                            &own_flags[index * views]});
      }
      continue;
    }
    transfers.sends.push_back({peer, std::as_bytes(std::span(own_flags))});
    transfers.receives.push_back(
        {peer, std::as_writable_bytes(std::span(next_flags, theirs.size() * views))});
    for (const std::byte* values : bucket.subtrees) {
      transfers.sends.push_back(
          {peer, bucket.cut(values, slice_of(peer, topology.size(), bucket.count))});
    }
    for (const Range& subtree : theirs) {
      transfers.receives.push_back({peer, {next_values, next_values + slice_bytes}});
      subtrees.push_back({subtree.begin, next_values, next_flags});
      next_values += slice_bytes;
      next_flags += views;
    }
  }
  transport.exchange(std::move(transfers));
  finish_tree(bucket, own_slice, subtrees);
}

void all_gather(const FlatBucket& bucket, Transport& transport) {
  const auto slice = [&](std::int64_t process) {
    return bucket.cut(bucket.total, slice_of(process, transport.processes(), bucket.count));
  };
  Transfers transfers;
  for (std::int64_t peer = 0; peer < transport.processes(); ++peer) {
    if (peer != transport.process()) {
      transfers.sends.push_back({peer, slice(transport.process())});
      transfers.receives.push_back({peer, slice(peer)});
    }
  }
  transport.exchange(std::move(transfers));
}

std::int64_t elements_sent(const Topology& topology, std::int64_t process, std::int64_t count) {
  const std::int64_t own = slice_of(process, topology.size(), count).size();
  return (std::ssize(topology.subtrees(process)) * (count - own)) + ((topology.size() - 1) * own);
}

}  // namespace detddp::detail
