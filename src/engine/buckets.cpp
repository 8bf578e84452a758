#include "engine/buckets.h"

#include <algorithm>
#include <map>
#include <utility>

#include "distributed/gpu_buckets.h"

namespace detddp::detail {
namespace {

// From this size on, copying a tensor into a shared bucket costs more than a round of its own.
constexpr std::int64_t kStandsAloneBytes = std::int64_t{512} << 10;

struct OpenBucket {
  std::vector<Segment> segments;
  std::int64_t count = 0;
};

}  // namespace

BucketPlan::BucketPlan(std::vector<TensorSpec> all, std::int64_t bucket_bytes, bool for_gpus)
    : specs(std::move(all)), buckets_of(specs.size()) {
  std::map<SumType, OpenBucket> open;
  const auto seal = [&](SumType type, OpenBucket& bucket) {
    if (!bucket.segments.empty()) {
      buckets.push_back({type, std::exchange(bucket, {}).segments});
    }
  };

  for (std::size_t index = 0; index < specs.size(); ++index) {
    const SumType type = specs[index].sum_type();
    const Range whole{0, specs[index].count()};
    const std::int64_t capacity = std::max<std::int64_t>(1, bucket_bytes / size_of(type));
    OpenBucket& bucket = open[type];
    if (for_gpus) {
      std::int64_t begin = 0;
      do {
        const Range part{begin, std::min(whole.end, begin + padded(capacity) - bucket.count)};
        bucket.segments.push_back({index, part});
        bucket.count += padded(part.size());
        if (bucket.count >= capacity) {
          seal(type, bucket);
        }
        begin = part.end;
      } while (begin < whole.end);
      continue;
    }
    if (whole.size() >= std::min(capacity, kStandsAloneBytes / size_of(type))) {
      const std::int64_t parts = ((whole.size() - 1) / capacity) + 1;
      for (std::int64_t part = 0; part < parts; ++part) {
        buckets.push_back({type, {{index, whole.part(part, parts)}}});
      }
      continue;
    }
    if (bucket.count + whole.size() > capacity) {
      seal(type, bucket);
    }
    bucket.segments.push_back({index, whole});
    bucket.count += whole.size();
  }
  const std::size_t full = buckets.size();
  for (auto& [type, bucket] : open) {
    seal(type, bucket);
  }
  overlapped = for_gpus ? full : buckets.size();

  for (std::size_t index = 0; index < buckets.size(); ++index) {
    for (const Segment& segment : buckets[index].segments) {
      buckets_of[segment.tensor].push_back(index);
    }
  }
}

}  // namespace detddp::detail
