#pragma once

#include <detddp/sampler.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>

#include "data/batch_order.h"
#include "runtime/runtime.h"

namespace detddp::detail {

/// What the copies of a sampler share. The position is the stock loader's; ours keeps its own.
struct SamplerState {
  static const std::shared_ptr<SamplerState>& of(const DetSampler& sampler) {
    return sampler.state_;
  }

  void seek(DataPosition position, bool is_restored = false) {
    start = position;
    requests = 0;
    restored = is_restored;
  }

  /// Keeps the last, which may have sorted a table. Thread-safe.
  std::shared_ptr<const BatchOrder> order_of(std::int64_t epoch) {
    const std::scoped_lock lock(mutex);
    if (!last_order || last_order->epoch() != epoch) {
      last_order = std::make_shared<const BatchOrder>(sampling, epoch);
    }
    return last_order;
  }

  std::int64_t next_batch() const { return std::min(start.batch + requests, sampling.batches()); }

  /// The position after the last batch that a stock loader handed out. It begins with `prefetch`
  /// requests, or until one finds nothing, and then makes one for each batch that it hands out.
  DataPosition consumed(std::int64_t prefetch) const {
    const std::int64_t ahead = std::min({prefetch, sampling.batches() - start.batch + 1, requests});
    return {start.epoch, std::min(start.batch + requests - ahead, sampling.batches())};
  }

  std::shared_ptr<Runtime> job;
  Sampling sampling;
  bool global_view = false;
  std::shared_ptr<RngRegistry::Entry> entry;

  /// Where the position was last set, and the calls of `next` since.
  DataPosition start;
  std::int64_t requests = 0;
  bool restored = false;
  std::mutex mutex;
  std::shared_ptr<const BatchOrder> last_order;
};

}  // namespace detddp::detail
