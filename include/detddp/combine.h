#pragma once

#include <cstdint>

namespace detddp {

/// What becomes of a tensor that the replicas change in a step. All start from the same value.
enum class Combine : std::uint8_t {
  /// Rank 0's value, as in DDP.
  First,
  /// The value before the step plus every replica's change, as for counts.
  Sum,
  /// The replicas' mean, weighted by shard size, as for a moving average of a batch's mean.
  Mean,
  /// By element, of the replicas that changed the tensor, as for a quantisation observer.
  Min,
  Max,
};

}  // namespace detddp
