#include "engine/model_sums.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "support/error.h"
#include "trace/hasher.h"

namespace detddp::detail {
namespace {

constexpr const char* kDense = "the gradient";
constexpr const char* kSparse = "the sparse gradient";
constexpr const char* kBuffer = "the buffer";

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
                       const ParameterSet& master) {
  const at::Tensor weight = packed.narrow(0, 0, 1);
  at::Tensor means = packed.slice(0, 1) / weight;
  if (!packed.is_cpu()) {
    means =
        at::where(weight > 0, means,
                  joined(layer, [&](std::size_t index) { return master.buffers()[index].tensor; }));
  }
  std::int64_t offset = 0;
  for (const std::size_t index : buffers_of(layer)) {
    at::Tensor buffer = master.buffers()[index].tensor.variable_data();
    const at::Tensor mean = means.narrow(0, offset, buffer.numel()).view(buffer.sizes());
    buffer.copy_(buffer.is_floating_point() ? mean : mean.round());
    offset += buffer.numel();
  }
}

at::Tensor extract(Totals& totals, const std::string& key) {
  auto node = totals.extract(key);
  return node ? std::move(node.mapped()) : at::Tensor();
}

}  // namespace

ModelSums::ModelSums(ReplicatedModule& model, bool gradients, bool buffers,
                     std::span<const Range> workers)
    : model_(model.shared_from_this()),
      gradient_summand_(model.master().parameters().size()),
      reducer_(model.job().dist(), model.job().options().bucket_bytes()) {
  reducer_.start(choose_summands(gradients, buffers), workers);
}

std::vector<TensorSpec> ModelSums::choose_summands(bool gradients, bool buffers) {
  const ParameterSet& master = model_->master();
  std::vector<TensorSpec> specs;
  // Last parameter first: that is roughly the order in which backward delivers them.
  for (std::size_t parameter = gradient_summand_.size(); gradients && parameter-- > 0;) {
    const at::Tensor& tensor = master.parameters()[parameter].tensor;
    if (tensor.requires_grad() && !master.has_sparse_gradient(parameter)) {
      gradient_summand_[parameter] = specs.size();
      specs.push_back(TensorSpec::like(tensor));
    }
  }

  first_averaged_ = specs.size();
  if (buffers && model_->job().options().batchnorm() != BatchNormPolicy::Broadcast) {
    averaged_ = master.statistics();
  }
  for (const RunningStatistics& layer : averaged_) {
    std::int64_t count = 1;
    for (const std::size_t buffer : buffers_of(layer)) {
      count += master.buffers()[buffer].tensor.numel();
    }
    specs.emplace_back(count, at::kDouble);
  }
  return specs;
}

std::string ModelSums::fingerprint() const {
  Hasher hasher;
  for (std::size_t parameter = 0; parameter < gradient_summand_.size(); ++parameter) {
    const at::Tensor& tensor = model_->master().parameters()[parameter].tensor;
    hasher.integer(gradient_summand_[parameter] ? 1 : 0)
        .bytes(std::as_bytes(std::span(tensor.strides())));
  }
  for (const TensorSpec& spec : reducer_.plan().specs) {
    hasher.integer(spec.count()).integer(size_of(spec.sum_type()));
  }
  return hasher.hex().substr(0, 12);
}

std::string ModelSums::key(const char* kind, const NamedTensor& tensor) const {
  return std::string(kind) + " \"" + tensor.name + "\" of model \"" + model_->name() + "\"";
}

void ModelSums::add_gradient(std::size_t worker, std::int64_t rank, std::size_t parameter,
                             at::Tensor gradient, NamedSums& tally) {
  if (!gradient.defined()) {
    return;
  }
  const NamedTensor& named = model_->master().parameters()[parameter];
  if (gradient.is_sparse()) {
    tally.add(key(kSparse, named), rank, gradient.to(sum_type(gradient.scalar_type())).coalesce());
  } else if (const auto index = gradient_summand_[parameter]) {
    reducer_.add(worker, *index, rank, std::move(gradient));
  } else {
    tally.add(key(kDense, named), rank, gradient.to(sum_type(gradient.scalar_type())));
  }
}

void ModelSums::close_gradient(std::size_t worker, std::size_t parameter) {
  if (const auto index = gradient_summand_[parameter]) {
    reducer_.mark_ready(worker, *index);
  }
}

void ModelSums::add_buffers(std::size_t worker, std::int64_t rank, std::int64_t samples,
                            const ReplicaBuffers& own, NamedSums& tally) {
  const UniqueTensors& buffers = model_->master().buffers();
  std::vector<bool> averaged(buffers.size());
  for (std::size_t index = 0; index < averaged_.size(); ++index) {
    const auto members = buffers_of(averaged_[index]);
    std::int64_t count = 1;
    for (const std::size_t buffer : members) {
      averaged[buffer] = true;
      count += own[buffer].numel();
    }
    const TensorSpec& spec = reducer_.plan().specs[first_averaged_ + index];
    if (count != spec.count()) {
      fail("it resized the running statistics \"", buffers[members.front()].name,
           "\", which cannot be averaged then; use BatchNormPolicy::Broadcast");
    }
    if (std::ranges::any_of(members, std::bind_front(&ReplicaBuffers::has_changed, &own))) {
      reducer_.add(worker, first_averaged_ + index, rank,
                   pack_statistics(averaged_[index], own, static_cast<double>(samples)));
    }
  }
  for (std::size_t buffer = 0; rank == 0 && buffer < buffers.size(); ++buffer) {
    if (!averaged[buffer] && own.has_changed(buffer)) {
      tally.add(key(kBuffer, buffers[buffer]), 0, own[buffer].detach().clone());
    }
  }
}

Tensors ModelSums::take_gradients(Totals& totals) {
  const UniqueTensors& parameters = model_->master().parameters();
  const auto any_of_kind = [&](const char* kind) {
    const auto first = totals.lower_bound(kind);
    return first != totals.end() && first->first.starts_with(kind);
  };
  const bool irregular = any_of_kind(kDense) || any_of_kind(kSparse);

  const c10::Device device = model_->job().dist().device();
  Tensors gradients(parameters.size());
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    at::Tensor& gradient = gradients[parameter];
    if (const auto index = gradient_summand_[parameter]) {
      gradient = reducer_.take(*index);
    }
    if (!irregular) {
      continue;
    }
    if (const at::Tensor dense = extract(totals, key(kDense, parameters[parameter]));
        dense.defined()) {
      gradient = TensorSpec::like(parameters[parameter].tensor).allocate(device).copy_(dense);
    }
    if (const at::Tensor sparse = extract(totals, key(kSparse, parameters[parameter]));
        sparse.defined()) {
      gradient = gradient.defined() ? gradient.add_(sparse.to(device)) : sparse.to(device).clone();
    }
  }
  return gradients;
}

// Through variable_data, since a batchnorm layer of the master's own would not bump a version.
void ModelSums::write_buffers(const Totals& totals) {
  const ParameterSet& master = model_->master();
  for (std::size_t index = 0; index < averaged_.size(); ++index) {
    if (const at::Tensor packed = reducer_.take(first_averaged_ + index); packed.defined()) {
      unpack_statistics(packed, averaged_[index], master);
    }
  }
  for (const NamedTensor& buffer : master.buffers().tensors) {
    const auto found = totals.find(key(kBuffer, buffer));
    if (found == totals.end()) {
      continue;
    }
    const at::Tensor& value = found->second;
    if (value.sizes() == buffer.tensor.sizes() && value.dtype() == buffer.tensor.dtype()) {
      buffer.tensor.variable_data().copy_(value);
    } else {
      buffer.tensor.set_data(value.to(buffer.tensor.device()).contiguous());
    }
  }
}

}  // namespace detddp::detail
