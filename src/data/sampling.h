#pragma once

#include <detddp/sampler.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "data/blocks.h"
#include "data/length_buckets.h"
#include "data/population.h"
#include "support/fields.h"

namespace detddp::detail {

/// Everything that decides which samples form which batch and shard.
struct Sampling {
  /// Throws `Error` if a setting is out of range, or two do not go together.
  Sampling(const Job& job, std::int64_t data_size, std::int64_t batch_size,
           const SamplerOptions& options);

  bool has_token_budget() const { return buckets && !buckets->cuts().empty(); }
  std::int64_t batches() const;
  /// The size of an epoch's smallest batch.
  std::int64_t smallest_batch() const;
  /// What two samplers of one job must share to give the same batches.
  Fields fields() const;
  /// Throws `Error`, on behalf of `who`, unless this is a position. It may be an epoch's end.
  void check_position(std::string_view who, std::int64_t epoch, std::int64_t batch) const;
  /// Throws `Error` unless `epoch` is the one after an epoch's end that was `restored`.
  void check_follows(std::string_view who, DataPosition restored, std::int64_t epoch,
                     std::string_view start) const;

  std::uint64_t seed;
  std::optional<std::string> name;
  std::int64_t size;
  std::int64_t global_batch;
  bool shuffle;
  Tail tail;
  std::shared_ptr<const Population> population;
  /// Samples in each epoch.
  std::int64_t length;
  /// Either may be null.
  std::shared_ptr<const Blocks> blocks;
  std::shared_ptr<const LengthBuckets> buckets;
  std::int64_t replicas;
  Range ranks;
};

}  // namespace detddp::detail
