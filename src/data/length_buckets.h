#pragma once

#include <detddp/sampler.h>

#include <cstdint>
#include <vector>

#include "data/population.h"
#include "support/fields.h"

namespace detddp::detail {

/// Puts members of like length in one batch. It is a stored format: see docs/formats.md.
class LengthBuckets {
 public:
  /// Throws `Error` if the lengths do not fit the data set, or a member exceeds the budget.
  LengthBuckets(const at::Tensor& lengths, const Population& population, std::int64_t data_size,
                std::int64_t global_batch, const SamplerOptions& options);

  const Fields& fields() const { return fields_; }
  /// Under a token budget, where each batch starts among the members sorted by length, and then
  /// their number. These do not depend on the epoch. Otherwise empty.
  const std::vector<std::int64_t>& cuts() const { return cuts_; }

  /// Batches that are sorted together.
  std::int64_t pool_batches() const { return pool_batches_; }

  /// Sorts an epoch's members by length, pool by pool.
  void sort(std::vector<std::int64_t>& members) const;

 private:
  void cut_by_tokens(std::int64_t max_tokens, std::int64_t global_batch);

  /// By member.
  std::vector<std::int64_t> lengths_;
  std::int64_t pool_batches_;
  std::int64_t pool_;
  std::vector<std::int64_t> cuts_;
  Fields fields_;
};

}  // namespace detddp::detail
