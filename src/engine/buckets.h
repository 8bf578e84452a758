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
  /// Cuts large tensors and joins small ones, keeping roughly to their order. For GPUs it fills
  /// each bucket, since there a round costs far more than a copy.
  BucketPlan(std::vector<TensorSpec> all, std::int64_t bucket_bytes, bool for_gpus);

  std::vector<TensorSpec> specs;
  std::vector<Bucket> buckets;
  /// So many travel one by one during backward. The rest, which for GPUs are those that did not
  /// fill, travel together after it.
  std::size_t overlapped = 0;
  /// By tensor.
  std::vector<std::vector<std::size_t>> buckets_of;
};

}  // namespace detddp::detail
