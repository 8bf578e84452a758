#pragma once

#include <detddp/batch.h>
#include <detddp/sampler.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "data/permutation.h"
#include "data/sampling.h"

namespace detddp::detail {

/// One epoch's batches. Thread-safe.
class BatchOrder {
 public:
  BatchOrder(const Sampling& sampling, std::int64_t epoch);

  std::int64_t epoch() const { return epoch_; }
  BatchShape shape(std::int64_t batch) const;
  /// The data set indices at these rows of a global batch.
  std::vector<std::size_t> indices(std::int64_t batch, Range rows) const;

 private:
  void sort_by_length();
  /// Replaces each position in the order before any sorting with the member there.
  void to_members(std::span<std::int64_t> positions) const;
  Range positions_of(std::int64_t batch) const;

  Sampling sampling_;
  std::int64_t epoch_;
  Draw draw_;
  std::optional<Permutation> permutation_;
  std::optional<BlockOrder> block_order_;
  /// The members by position, for an order that cannot be computed one by one.
  std::vector<std::int64_t> table_;
  /// With lengths, which of the sorted batches each one is.
  std::vector<std::int64_t> batch_order_;
};

}  // namespace detddp::detail
