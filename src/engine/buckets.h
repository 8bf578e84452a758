#pragma once

#include <detddp/range.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/tensor_spec.h"

namespace detddp::detail {

/// Some of one tensor's elements, in memory order.
struct Segment {
  std::size_t tensor;
  Range elements;
};

/// The unit of work of a reducer. Sums are per element, so the cuts cannot change a bit.
struct Bucket {
  SumType type;
  std::vector<Segment> segments;
};

/// The tensors that a reducer sums, and its buckets in the order in which they travel.
struct BucketPlan {
  /// Cuts large tensors and joins small ones, keeping roughly to their order.
  BucketPlan(std::vector<TensorSpec> all, std::int64_t bucket_bytes);

  std::vector<TensorSpec> specs;
  std::vector<Bucket> buckets;
  /// By tensor.
  std::vector<std::vector<std::size_t>> buckets_of;
};

}  // namespace detddp::detail
