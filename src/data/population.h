#pragma once

#include <detddp/sampler.h>

#include <cstdint>
#include <vector>

#include "kernels/philox.h"
#include "support/fields.h"

namespace detddp::detail {

/// Throws `Error`, naming `what`, unless the tensor is a vector of integers.
std::vector<std::int64_t> integers_in(const at::Tensor& tensor, const char* what);

/// The samples that an epoch draws from, numbered from 0, and their weights. How a weighted one is
/// picked is a stored format: see docs/formats.md.
class Population {
 public:
  /// Throws `Error` if the subset or the weights do not fit a data set of this size.
  Population(std::int64_t data_size, const SamplerOptions& options);

  std::int64_t size() const { return size_; }
  bool is_weighted() const { return has_replacement() || !weights_.empty(); }
  bool has_replacement() const { return !running_totals_.empty(); }
  /// Members that an epoch can draw, each once.
  std::int64_t drawable() const;
  /// Digests of the subset and the weights, where there are any.
  const Fields& fields() const { return fields_; }

  /// The member that 64 random bits pick, by weight.
  std::int64_t pick(std::uint64_t bits) const;
  /// Without replacement: all drawable members, in the order in which they are drawn.
  std::vector<std::int64_t> draw_all(const Draw& draw) const;
  /// A member's index in the data set.
  std::int64_t index_of(std::int64_t member) const {
    return subset_.empty() ? member : subset_[member];
  }

 private:
  void take_subset(const at::Tensor& subset, std::int64_t data_size);
  void take_weights(const at::Tensor& weights, std::int64_t data_size, bool replacement);

  std::int64_t size_;
  std::vector<std::int64_t> subset_;
  /// Whole numbers, so that no rounding depends on a member's place.
  std::vector<std::uint64_t> running_totals_;
  /// In place of those, without replacement.
  std::vector<double> weights_;
  Fields fields_;
};

}  // namespace detddp::detail
