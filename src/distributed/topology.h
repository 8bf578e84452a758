#pragma once

#include <detddp/range.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/tree.h"

namespace detddp::detail {

/// Which process computes which ranks, and the whole subtrees that it can therefore sum alone.
class Topology {
 public:
  /// `ranks` are consecutive, not empty, and start at 0.
  explicit Topology(std::vector<Range> ranks) : ranks_(std::move(ranks)) {
    for (const Range& range : ranks_) {
      subtrees_.push_back(whole_subtrees(range, replicas()));
      subtree_count_ += std::ssize(subtrees_.back());
    }
  }

  /// The split of a job: as even as can be.
  static Topology even(std::int64_t replicas, std::int64_t owners) {
    std::vector<Range> ranks;
    ranks.reserve(owners);
    for (std::int64_t owner = 0; owner < owners; ++owner) {
      ranks.push_back(Range{0, replicas}.part(owner, owners));
    }
    return Topology(std::move(ranks));
  }

  std::int64_t replicas() const { return ranks_.back().end; }
  std::int64_t size() const { return std::ssize(ranks_); }
  Range ranks(std::int64_t owner) const { return ranks_[owner]; }
  const std::vector<Range>& subtrees(std::int64_t owner) const { return subtrees_[owner]; }
  /// Over all processes.
  std::int64_t subtree_count() const { return subtree_count_; }

  std::int64_t owner_of(std::int64_t rank) const {
    return std::ranges::upper_bound(ranks_, rank, {}, &Range::end) - ranks_.begin();
  }

 private:
  std::vector<Range> ranks_;
  std::vector<std::vector<Range>> subtrees_;
  std::int64_t subtree_count_ = 0;
};

}  // namespace detddp::detail
