#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engine/packed_statistics.h"
#include "engine/reducer.h"
#include "engine/replica_buffers.h"
#include "engine/state_sync.h"
#include "runtime/runtime.h"

namespace detddp::detail {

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
  /// Whether the reducer has the packed statistics, as its only tensor.
  bool averages_;
  /// By buffer: whether it belongs to any layer's running statistics.
  std::vector<bool> is_statistic_;
  Reducer reducer_;
};

}  // namespace detddp::detail
