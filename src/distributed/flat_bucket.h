#pragma once

#include <ATen/core/Tensor.h>
#include <detddp/range.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/sum.h"

namespace detddp::detail {

/// One tensor's elements in a bucket.
struct BucketView {
  std::int64_t count = 0;
  /// The sum over each of `DistContext::local_subtrees`, or null where no rank in it had a value.
  std::vector<const std::byte*> subtrees;
  /// Room for the total. It may be one of `subtrees`.
  std::byte* total = nullptr;
  /// Set by `reduce_scatter`: whether any process had a value, and so whether `total` gets one.
  bool present = false;
};

struct BucketViews {
  SumType type;
  std::vector<BucketView> views;
};

/// Host memory that is kept from one bucket to the next, since fresh pages cost more than the sums
/// do.
class ScratchBuffer {
 public:
  /// At least `size` bytes, valid until the next call.
  std::byte* reserve(std::int64_t size);

 private:
  at::Tensor bytes_;
};

/// A bucket's views laid end to end in host memory, so that a slice of the bucket travels as one
/// message.
struct FlatBucket {
  /// A single view stays where it is. Several are copied into `scratch`.
  static FlatBucket pack(SumType type, std::span<BucketView> views, ScratchBuffer& scratch);
  /// Copies the total to the views that are present.
  void unpack() const;

  std::int64_t bytes(std::int64_t elements) const { return elements * size_of(type); }
  template <typename Byte>
  std::span<Byte> cut(Byte* values, Range elements) const {
    return {values + bytes(elements.begin), values + bytes(elements.end)};
  }

  SumType type;
  std::span<BucketView> views;
  std::int64_t count = 0;
  /// By subtree of this process. A missing value is stale bytes here, and travels all the same,
  /// since the receiver fixes its length before it can know.
  std::vector<const std::byte*> subtrees;
  std::byte* total = nullptr;
};

}  // namespace detddp::detail
