#include "engine/buffer_sync.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace detddp::detail {

BufferSync::BufferSync(const ParameterSet& originals, std::string module_name, Runtime& runtime,
                       CombineRules rules)
    : originals_(&originals),
      others_(std::move(module_name), std::move(rules), runtime.diagnostics()),
      averages_(runtime.options().batchnorm() != BatchNormPolicy::Broadcast &&
                !originals.statistics().empty()),
      is_statistic_(originals.buffers().size()),
      reducer_(runtime.dist(), runtime.options().bucket_bytes()) {
  for (const RunningStatistics& layer : originals.statistics()) {
    for (const std::size_t buffer : buffers_of(layer)) {
      is_statistic_[buffer] = true;
      if (averages_ && others_.rules().of(originals.buffers()[buffer])) {
        fail("DetDDP: combine names \"", originals.buffers()[buffer].name,
             "\", which the batchnorm policy averages; leave it out, or use Broadcast");
      }
    }
  }
}

void BufferSync::start(std::span<const Range> workers) {
  std::vector<TensorSpec> specs;
  if (averages_) {
    specs.emplace_back(packed_size(*originals_), at::kDouble);
  }
  reducer_.start(std::move(specs), workers);
}

void BufferSync::add(std::size_t worker, const ShardShare& shard, const ReplicaBuffers& own,
                     StepReport& report) {
  bool has_new_statistics = false;
  for (std::size_t index = 0; index < own.size(); ++index) {
    const bool is_statistic = index < is_statistic_.size() && is_statistic_[index];
    if (is_statistic && averages_) {
      has_new_statistics = has_new_statistics || own.has_changed(index);
    } else if (own.has_changed(index)) {
      others_.add(own.original(index), own.initial(index), own[index], shard, is_statistic, report);
    }
  }
  if (has_new_statistics) {
    reducer_.add(worker, 0, shard.rank, pack_statistics(*originals_, own, shard.samples));
  }
}

std::vector<BufferUpdate> BufferSync::take(StepReport& total) {
  const UniqueTensors& buffers = originals_->buffers();
  std::vector<BufferUpdate> updates;
  if (const at::Tensor packed = averages_ ? reducer_.take(0) : at::Tensor(); packed.defined()) {
    updates = unpack_statistics(*originals_, packed);
  }
  for (const UniqueTensors* list : {&buffers, &originals_->parameters()}) {
    for (const NamedTensor& original : *list) {
      if (total.state_sums.empty() && total.state_maxima.empty() && total.state_hashes.empty()) {
        break;
      }
      const at::Tensor& old = original.tensor;
      if (const at::Tensor value = others_.take(original, total); value.defined()) {
        updates.push_back(
            {old, value, value.sizes() == old.sizes() && value.dtype() == old.dtype()});
      }
    }
  }
  return updates;
}

}  // namespace detddp::detail
