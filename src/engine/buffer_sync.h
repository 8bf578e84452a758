#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engine/parameter_set.h"
#include "engine/reducer.h"
#include "engine/replica_buffers.h"
#include "engine/step_report.h"

namespace detddp::detail {

/// The value that one of the wrapped module's buffers takes after a step.
struct BufferUpdate {
  at::Tensor buffer;
  at::Tensor value;
  /// If not, a replica gave it another shape or dtype.
  bool in_place = true;
};

/// Makes one module's buffers the same on all replicas after a step. Running statistics are
/// averaged by shard size, in buckets. Other buffers take rank 0's values, by the step's report.
class BufferSync {
 public:
  /// Without `averages`, running statistics are rank 0's too.
  BufferSync(const ParameterSet& originals, std::string module_name, bool averages,
             DistContext& dist, std::int64_t bucket_bytes);

  void start(std::span<const Range> workers);
  Reducer& reducer() { return reducer_; }

  /// Takes what a replica has made of its buffers on a shard of `samples`.
  void add(std::size_t worker, std::int64_t rank, std::int64_t samples, const ReplicaBuffers& own,
           StepReport& report);

  /// For the buffers that some replica has changed.
  std::vector<BufferUpdate> take(StepReport& total);

 private:
  std::string name_in_report(std::size_t buffer) const;

  const ParameterSet* originals_;
  std::string module_name_;
  /// The reducer has one tensor for each.
  std::span<const RunningStatistics> averaged_layers_;
  /// By buffer.
  std::vector<bool> is_averaged_;
  Reducer reducer_;
};

}  // namespace detddp::detail
