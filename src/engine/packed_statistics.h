#pragma once

// A module's running statistics travel as one float64 vector. For each layer it has a weight, and
// then the layer's buffers times that. The weight is the shard's size if the layer ran, and else 0.
// The device finds that out itself, so the host does not wait for it.

#include <span>
#include <vector>

#include "engine/parameter_set.h"
#include "engine/replica_buffers.h"

namespace detddp::detail {

/// The value that one of the wrapped module's buffers takes after a step.
struct BufferUpdate {
  at::Tensor buffer;
  at::Tensor value;
  /// If not, a replica gave it another shape or dtype.
  bool in_place = true;
};

c10::SmallVector<std::size_t, 3> buffers_of(const RunningStatistics& layer);

std::int64_t packed_size(const ParameterSet& originals);

/// Throws `Error` if the replica has resized a buffer.
at::Tensor pack_statistics(const ParameterSet& originals, const ReplicaBuffers& own,
                           std::int64_t samples);

/// From the sum over all replicas.
std::vector<BufferUpdate> unpack_statistics(const ParameterSet& originals, const at::Tensor& total);

}  // namespace detddp::detail
