#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engine/parameter_set.h"
#include "engine/reducer.h"
#include "engine/replica_buffers.h"
#include "engine/state_sync.h"
#include "runtime/runtime.h"

namespace detddp::detail {

/// The value that one of the wrapped module's buffers takes after a step.
struct BufferUpdate {
  at::Tensor buffer;
  at::Tensor value;
  /// If not, a replica gave it another shape or dtype.
  bool in_place = true;
};

/// Makes one module's buffers the same on all replicas after a step. Running statistics are
/// averaged by shard size, in buckets. `StateSync` combines the rest.
class BufferSync {
 public:
  /// Throws `Error` if a rule names running statistics that the job's policy averages.
  BufferSync(const ParameterSet& originals, std::string module_name, Runtime& runtime,
             CombineRules rules);

  const CombineRules& rules() const { return others_.rules(); }
  void start(std::span<const Range> workers);
  Reducer& reducer() { return reducer_; }

  /// Takes what a replica has made of its buffers.
  void add(std::size_t worker, const ShardShare& shard, const ReplicaBuffers& own,
           StepReport& report);

  /// For the buffers that some replica has changed.
  std::vector<BufferUpdate> take(StepReport& total);

 private:
  const ParameterSet* originals_;
  StateSync others_;
  /// The reducer has one tensor for each.
  std::span<const RunningStatistics> averaged_layers_;
  /// By buffer: whether it belongs to any layer's running statistics.
  std::vector<bool> is_statistic_;
  Reducer reducer_;
};

}  // namespace detddp::detail
