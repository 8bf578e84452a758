#pragma once

#include <c10/core/Stream.h>

#include <span>
#include <vector>

#include "engine/tensor_spec.h"

namespace detddp::detail {

/// Adds values that are on a process's several GPUs, by peer copies along the tree. NCCL is kept
/// out of this: it starts a group's GPUs one by one, and an allocation on another thread in between
/// can deadlock with it.
///
/// The work is queued on `streams`, one for each GPU, after what the current streams have now. The
/// sum is on the first one's GPU. `partials` are in rank order, conform, and are consumed.
at::Tensor sum_over_peers(const TensorSpec& spec, std::span<Partial<at::Tensor>> partials,
                          const std::vector<c10::Stream>& streams);

}  // namespace detddp::detail
