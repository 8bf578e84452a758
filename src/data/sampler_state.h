#pragma once

#include <detddp/sampler.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "data/batch_order.h"
#include "job/job_state.h"

namespace detddp {

struct DetSampler::State {
  std::shared_ptr<detail::JobState> job;
  detail::Sampling sampling;

  std::int64_t epoch = 0;
  std::int64_t next_batch = 0;
  /// Whether nothing was read since the position was set.
  bool fresh = true;
  std::optional<detail::BatchOrder> order;
};

}  // namespace detddp
