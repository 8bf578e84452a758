#pragma once

#include <detddp/batch.h>
#include <detddp/sampler.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "data/permutation.h"
#include "data/population.h"
#include "support/fields.h"

namespace detddp::detail {

/// Everything that decides which samples form which batch and shard.
struct Sampling {
  std::uint64_t seed;
  std::int64_t size;
  std::int64_t global_batch;
  bool shuffle;
  Tail tail;
  /// Samples in each epoch.
  std::int64_t length;
  std::shared_ptr<const Population> population;
  std::int64_t replicas;
  Range ranks;

  std::int64_t batches() const;
  /// What two samplers of one job must share to give the same batches.
  Fields fields() const;
  /// Throws `Error`, on behalf of `who`, unless this is a position. It may be an epoch's end.
  void check_position(std::string_view who, std::int64_t epoch, std::int64_t batch) const;
  /// Throws `Error` unless `epoch` is the one after an epoch's end that was `restored`.
  void check_follows(std::string_view who, DataPosition restored, std::int64_t epoch,
                     std::string_view start) const;
};

/// One epoch's batches. Thread-safe.
class BatchOrder {
 public:
  BatchOrder(const Sampling& sampling, std::int64_t epoch);

  std::int64_t epoch() const { return epoch_; }
  BatchShape shape(std::int64_t batch) const;
  /// The data set indices at these rows of a global batch.
  std::vector<std::size_t> indices(std::int64_t batch, Range rows) const;

 private:
  std::int64_t member_at(std::int64_t position) const;

  Sampling sampling_;
  std::int64_t epoch_;
  Draw draw_;
  std::optional<Permutation> permutation_;
};

}  // namespace detddp::detail
