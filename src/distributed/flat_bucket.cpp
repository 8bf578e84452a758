#include "distributed/flat_bucket.h"

#include <ATen/ops/empty.h>

#include <algorithm>

namespace detddp::detail {

std::byte* ScratchBuffer::reserve(std::int64_t size) {
  if (!bytes_.defined() || bytes_.numel() < size) {
    bytes_ = at::empty({std::max<std::int64_t>(size, 1)}, at::kByte);
  }
  return static_cast<std::byte*>(bytes_.data_ptr());
}

FlatBucket FlatBucket::pack(SumType type, std::span<BucketView> views, ScratchBuffer& scratch) {
  FlatBucket bucket{type, views};
  for (const BucketView& view : views) {
    bucket.count += view.count;
  }
  const std::int64_t size = bucket.bytes(bucket.count);
  if (views.size() == 1) {
    bucket.total = views.front().total;
    for (const std::byte* values : views.front().subtrees) {
      bucket.subtrees.push_back(values != nullptr ? values : scratch.reserve(size));
    }
    return bucket;
  }

  const std::int64_t subtrees = std::ssize(views.front().subtrees);
  bucket.total = scratch.reserve(subtrees * size);
  std::byte* next = bucket.total;
  for (std::int64_t subtree = 0; subtree < subtrees; ++subtree) {
    bucket.subtrees.push_back(next);
    for (const BucketView& view : views) {
      if (view.subtrees[subtree] != nullptr) {
        std::copy_n(view.subtrees[subtree], bucket.bytes(view.count), next);
      }
      next += bucket.bytes(view.count);
    }
  }
  return bucket;
}

void FlatBucket::unpack() const {
  const std::byte* next = total;
  for (const BucketView& view : views) {
    if (views.size() > 1 && view.present) {
      std::copy_n(next, bytes(view.count), view.total);
    }
    next += bytes(view.count);
  }
}

}  // namespace detddp::detail
