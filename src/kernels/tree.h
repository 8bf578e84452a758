#pragma once

// The one order of every sum over replicas, and a stored format:
//
//   sum[lo, hi) = sum[lo, lo + k) + sum[lo + k, hi),  k the largest power of two below hi - lo.
//
// Starting from [0, replicas), every subtree is an aligned block of ranks, cut off at `replicas`.
// So two ranks meet in the block of their highest differing bit, and a missing rank is skipped
// without moving anyone else.

#include <detddp/range.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace detddp::detail {

/// The sum over one subtree. `rank` is any rank in it.
template <typename T>
struct Partial {
  std::int64_t rank;
  T value;
};

/// The smallest subtree that holds both ranks.
constexpr Range common_subtree(std::int64_t a, std::int64_t b, std::int64_t replicas) {
  const auto bits = std::bit_width(static_cast<std::uint64_t>(a ^ b));
  const std::int64_t begin = (a >> bits) << bits;
  return {begin, std::min(begin + (std::int64_t{1} << bits), replicas)};
}

/// The fewest subtrees that make up `ranks`, in order.
inline std::vector<Range> whole_subtrees(Range ranks, std::int64_t replicas) {
  std::vector<Range> subtrees;
  for (std::int64_t begin = ranks.begin; begin < ranks.end; begin = subtrees.back().end) {
    std::int64_t size = begin != 0 ? begin & -begin : std::int64_t{1} << 62;
    while (std::min(begin + size, replicas) > ranks.end) {
      size /= 2;
    }
    subtrees.push_back({begin, std::min(begin + size, replicas)});
  }
  return subtrees;
}

/// How many of two or more partials, in rank order, lie in the left half of their subtree.
template <typename Element>
std::size_t left_count(std::span<Element> partials) {
  const auto differing = static_cast<std::uint64_t>(partials.front().rank ^ partials.back().rank);
  const auto top_bit = static_cast<std::int64_t>(std::bit_floor(differing));
  const auto on_left = [&](const Element& partial) { return (partial.rank & top_bit) == 0; };
  return std::ranges::partition_point(partials, on_left) - partials.begin();
}

/// The sum of one or more partials in rank order, which it consumes.
template <typename T, typename Add>
T tree_sum(std::span<Partial<T>> partials, const Add& add) {
  if (partials.size() == 1) {
    return std::move(partials.front().value);
  }
  const std::size_t left = left_count(partials);
  return add(tree_sum(partials.first(left), add), tree_sum(partials.subspan(left), add));
}

/// Takes values in rank order from `first_rank` on, and adds each subtree as soon as it is whole.
/// It holds at most two partials for each level of the tree.
template <typename T>
class PartialSums {
 public:
  PartialSums(std::int64_t first_rank, std::int64_t replicas)
      : first_rank_(first_rank), replicas_(replicas) {}

  /// Ranks that were passed over are missing.
  template <typename Add>
  void push(std::int64_t rank, T value, const Add& add) {
    settle(rank, add);
    partials_.push_back({rank, std::move(value)});
    settle(rank + 1, add);
  }

  /// Adds what can be added once no more values will come from below `end`.
  template <typename Add>
  void settle(std::int64_t end, const Add& add) {
    while (partials_.size() >= 2) {
      Partial<T>& left = partials_[partials_.size() - 2];
      const Range subtree = common_subtree(left.rank, partials_.back().rank, replicas_);
      if (subtree.begin < first_rank_ || subtree.end > end) {
        return;
      }
      T right = std::move(partials_.back().value);
      partials_.pop_back();
      left.value = add(std::move(left.value), std::move(right));
    }
  }

  std::vector<Partial<T>>& partials() { return partials_; }

 private:
  std::int64_t first_rank_;
  std::int64_t replicas_;
  std::vector<Partial<T>> partials_;
};

}  // namespace detddp::detail
