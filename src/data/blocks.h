#pragma once

#include <detddp/sampler.h>

#include <cstdint>
#include <span>
#include <vector>

#include "data/permutation.h"
#include "support/fields.h"

namespace detddp::detail {

/// Runs of consecutive members, such as files, that are shuffled as wholes.
struct Blocks {
  /// Throws `Error` unless they add up to `size` members.
  Blocks(std::int64_t size, const SamplerOptions& options);

  /// Each block's first member, and then the size.
  std::vector<std::int64_t> starts;
  std::int64_t buffer;
  Fields fields;
};

/// One epoch's order of members, in memory for each block and none for each member. It is a stored
/// format: see docs/formats.md. Thread-safe.
class BlockOrder {
 public:
  /// `generator` is at the first of the draws that it takes.
  BlockOrder(const Blocks& blocks, const Generator& generator);

  /// Replaces each position with the member there.
  void to_members(std::span<std::int64_t> positions) const;

 private:
  const Blocks* blocks_;
  Generator generator_;
  std::vector<std::int64_t> order_;
  /// The first position of each in that order, and then the size.
  std::vector<std::int64_t> starts_;
};

}  // namespace detddp::detail
