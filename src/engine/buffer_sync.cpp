#include "engine/buffer_sync.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace detddp::detail {
namespace {

c10::SmallVector<std::size_t, 3> buffers_of(const RunningStatistics& layer) {
  c10::SmallVector<std::size_t, 3> buffers{layer.mean, layer.variance};
  if (layer.batches) {
    buffers.push_back(*layer.batches);
  }
  return buffers;
}

template <typename BufferAt>
at::Tensor joined(const RunningStatistics& layer, const BufferAt& buffer_at) {
  Tensors parts;
  for (const std::size_t buffer : buffers_of(layer)) {
    parts.push_back(buffer_at(buffer).variable_data().to(at::kDouble).flatten());
  }
  return at::cat(parts);
}

template <typename BufferAt>
std::int64_t packed_size(const RunningStatistics& layer, const BufferAt& buffer_at) {
  std::int64_t size = 1;
  for (const std::size_t buffer : buffers_of(layer)) {
    size += buffer_at(buffer).numel();
  }
  return size;
}

// A layer's statistics travel as one float64 vector: the shard's size, then each buffer times it.
// A GPU finds out itself whether the layer ran, and if not, its replica has the weight 0.
at::Tensor pack_statistics(const RunningStatistics& layer, const ReplicaBuffers& own,
                           double samples) {
  const at::Tensor now = joined(layer, [&](std::size_t index) { return own[index]; });
  at::Tensor weight = at::full({1}, samples, now.options());
  if (!now.is_cpu()) {
    weight *= now.ne(joined(layer, [&](std::size_t index) { return own.initial(index); })).any();
  }
  return at::cat({weight, now * weight});
}

void unpack_statistics(const at::Tensor& packed, const RunningStatistics& layer,
                       const UniqueTensors& buffers, std::vector<BufferUpdate>& updates) {
  const at::Tensor weight = packed.narrow(0, 0, 1);
  at::Tensor means = packed.slice(0, 1) / weight;
  if (!packed.is_cpu()) {
    means = at::where(weight > 0, means,
                      joined(layer, [&](std::size_t index) { return buffers[index].tensor; }));
  }
  std::int64_t offset = 0;
  for (const std::size_t index : buffers_of(layer)) {
    const at::Tensor& buffer = buffers[index].tensor;
    const at::Tensor mean = means.narrow(0, offset, buffer.numel()).view(buffer.sizes());
    updates.push_back({buffer, buffer.is_floating_point() ? mean : mean.round()});
    offset += buffer.numel();
  }
}

}  // namespace

BufferSync::BufferSync(const ParameterSet& originals, std::string module_name, Runtime& runtime,
                       CombineRules rules)
    : originals_(&originals),
      others_(std::move(module_name), std::move(rules), runtime.diagnostics()),
      is_statistic_(originals.buffers().size()),
      reducer_(runtime.dist(), runtime.options().bucket_bytes()) {
  if (runtime.options().batchnorm() != BatchNormPolicy::Broadcast) {
    averaged_layers_ = originals.statistics();
  }
  for (const RunningStatistics& layer : originals.statistics()) {
    for (const std::size_t buffer : buffers_of(layer)) {
      is_statistic_[buffer] = true;
      if (!averaged_layers_.empty() && others_.rules().of(originals.buffers()[buffer])) {
        fail("DetDDP: combine names \"", originals.buffers()[buffer].name,
             "\", which the batchnorm policy averages; leave it out, or use Broadcast");
      }
    }
  }
}

void BufferSync::start(std::span<const Range> workers) {
  const auto original = [&](std::size_t index) { return originals_->buffers()[index].tensor; };
  std::vector<TensorSpec> specs;
  for (const RunningStatistics& layer : averaged_layers_) {
    specs.emplace_back(packed_size(layer, original), at::kDouble);
  }
  reducer_.start(std::move(specs), workers);
}

void BufferSync::add(std::size_t worker, const ShardShare& shard, const ReplicaBuffers& own,
                     StepReport& report) {
  for (std::size_t index = 0; index < averaged_layers_.size(); ++index) {
    const RunningStatistics& layer = averaged_layers_[index];
    if (packed_size(layer, [&](std::size_t buffer) { return own[buffer]; }) !=
        reducer_.plan().specs[index].count()) {
      fail("it resized the running statistics \"", originals_->buffers()[layer.mean].name,
           "\", which cannot be averaged then; use BatchNormPolicy::Broadcast");
    }
    if (std::ranges::any_of(buffers_of(layer),
                            std::bind_front(&ReplicaBuffers::has_changed, &own))) {
      reducer_.add(worker, index, shard.rank,
                   pack_statistics(layer, own, static_cast<double>(shard.samples)));
    }
  }
  for (std::size_t index = 0; index < own.size(); ++index) {
    const bool is_statistic = index < is_statistic_.size() && is_statistic_[index];
    if ((!is_statistic || averaged_layers_.empty()) && own.has_changed(index)) {
      others_.add(own.original(index), own.initial(index), own[index], shard, is_statistic, report);
    }
  }
}

std::vector<BufferUpdate> BufferSync::take(StepReport& total) {
  const UniqueTensors& buffers = originals_->buffers();
  std::vector<BufferUpdate> updates;
  for (std::size_t index = 0; index < averaged_layers_.size(); ++index) {
    if (const at::Tensor packed = reducer_.take(index); packed.defined()) {
      unpack_statistics(packed, averaged_layers_[index], buffers, updates);
    }
  }
  for (const UniqueTensors* list : {&buffers, &originals_->parameters()}) {
    for (const NamedTensor& original : *list) {
      if (total.state_sums.empty() && total.state_maxima.empty()) {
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
