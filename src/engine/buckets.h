#pragma once

#include <detddp/range.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/tensor_spec.h"

namespace detddp::detail {

/// Some of one summand's numbers, in memory order.
struct Segment {
  std::size_t summand;
  Range numbers;
};

/// The unit of work of a reduction. Sums are per element, so the cuts cannot change a bit.
struct Bucket {
  Number number;
  std::vector<Segment> segments;
};

/// What a reduction sums, and its buckets in the order in which they travel.
struct BucketPlan {
  /// Cuts large summands and joins small ones, keeping roughly to their order.
  BucketPlan(std::vector<Summand> all, std::int64_t bucket_bytes);

  std::vector<Summand> summands;
  std::vector<Bucket> buckets;
  /// By summand.
  std::vector<std::vector<std::size_t>> buckets_of;
};

}  // namespace detddp::detail
