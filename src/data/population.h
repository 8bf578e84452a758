#pragma once

#include <detddp/sampler.h>

#include <cstdint>
#include <vector>

#include "support/fields.h"

namespace detddp::detail {

/// The samples that an epoch draws from, numbered from 0, and their weights. How a weighted one is
/// picked is a stored format: see docs/formats.md.
class Population {
 public:
  /// Throws `Error` if the subset or the weights do not fit a data set of this size.
  Population(std::int64_t data_size, const SamplerOptions& options);

  std::int64_t size() const { return size_; }
  bool is_weighted() const { return !running_totals_.empty(); }
  /// Digests of the subset and the weights, where there are any.
  const Fields& fields() const { return fields_; }

  /// The member that 64 random bits pick, by weight.
  std::int64_t pick(std::uint64_t bits) const;
  /// A member's index in the data set.
  std::int64_t index_of(std::int64_t member) const {
    return subset_.empty() ? member : subset_[member];
  }

 private:
  void take_subset(const at::Tensor& subset, std::int64_t data_size);
  void take_weights(const at::Tensor& weights, std::int64_t data_size);

  std::int64_t size_;
  std::vector<std::int64_t> subset_;
  /// Whole numbers, so that no rounding depends on a member's place.
  std::vector<std::uint64_t> running_totals_;
  Fields fields_;
};

}  // namespace detddp::detail
