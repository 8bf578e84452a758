#include "engine/parameter_set.h"

#include <algorithm>
#include <unordered_map>

#include "support/dense.h"
#include "support/error.h"
#include "support/hash.h"

namespace detddp::detail {
namespace {

// By name, so that a user's own normalisation layers count too.
std::vector<RunningStatistics> find_statistics(const std::vector<NamedTensor>& buffers,
                                               const UniqueTensors& unique) {
  std::unordered_map<std::string, std::size_t> by_name;
  for (std::size_t position = 0; position < buffers.size(); ++position) {
    by_name.emplace(buffers[position].name, unique.index_of[position]);
  }
  std::vector<RunningStatistics> layers;
  for (const NamedTensor& buffer : buffers) {
    const std::string layer = buffer.name.substr(0, buffer.name.rfind('.') + 1);
    const auto find = [&](const char* name) {
      const auto found = by_name.find(layer + name);
      return found != by_name.end() ? std::optional(found->second) : std::nullopt;
    };
    const auto mean = find("running_mean");
    const auto variance = find("running_var");
    if (mean && variance &&
        std::ranges::find(layers, *mean, &RunningStatistics::mean) == layers.end()) {
      layers.push_back({*mean, *variance, find("num_batches_tracked")});
    }
  }
  return layers;
}

std::uint64_t hash_of_bytes(const at::Tensor& dense, std::size_t start, std::size_t size,
                            std::uint64_t seed) {
  if (dense.is_cpu()) {
    return XXH3_64bits_withSeed(&elements<const std::byte>(dense)[start], size, seed);
  }
  const at::Tensor bytes = dense.variable_data().as_strided({dense.numel()}, {1}).view(at::kByte);
  return hash_of_bytes(
      bytes.narrow(0, static_cast<std::int64_t>(start), static_cast<std::int64_t>(size)).cpu(), 0,
      size, seed);
}

}  // namespace

UniqueTensors::UniqueTensors(const std::vector<NamedTensor>& all) {
  std::unordered_map<const void*, std::size_t> seen;
  for (const NamedTensor& named : all) {
    const auto [entry, added] = seen.emplace(named.tensor.unsafeGetTensorImpl(), tensors.size());
    if (added) {
      tensors.push_back(named);
    }
    index_of.push_back(entry->second);
  }
}

ParameterSet::ParameterSet(const ModuleAdapter& module, c10::Device device)
    : device_(device),
      parameters_(module.parameters()),
      buffers_(module.buffers()),
      statistics_(find_statistics(module.buffers(), buffers_)) {
  for (const auto* list : {&parameters_, &buffers_}) {
    for (const auto& [name, tensor] : *list) {
      if (tensor.device() != device || tensor.layout() != at::kStrided || !tensor.is_leaf()) {
        fail("DetDDP: \"", name, "\" is a ", tensor.is_leaf() ? "" : "computed ", tensor.toString(),
             "; parameters and buffers must be dense tensors with no grad_fn, on ", device);
      }
    }
  }
  for (const NamedTensor& parameter : parameters_) {
    sparse_.push_back(module.has_sparse_gradient(parameter.tensor));
  }
  for (const NamedTensor& buffer : buffers_) {
    first_shapes_[buffer.tensor.unsafeGetTensorImpl()] = buffer.tensor.sizes().vec();
  }
}

Fields ParameterSet::fields() const {
  Fields fields;
  for (const auto* list : {&parameters_, &buffers_}) {
    for (const auto& [name, tensor] : *list) {
      fields.push_back({concat('"', name, '"'), concat(tensor.scalar_type(), " ", tensor.sizes(),
                                                       " with strides ", tensor.strides())});
    }
  }
  return fields;
}

std::uint64_t ParameterSet::spot_check(std::uint64_t step) const {
  constexpr std::size_t kSpot = 256;
  const std::uint64_t interval = device_.is_cpu() ? 1 : 64;
  if (step % interval != 0) {
    return 0;
  }
  std::uint64_t hash = 0;
  for (const auto* list : {&parameters_, &buffers_}) {
    for (const NamedTensor& named : *list) {
      if (named.tensor.numel() > 0 && named.tensor.is_non_overlapping_and_dense()) {
        const std::size_t size = named.tensor.nbytes();
        const std::size_t start = step / interval % (((size - 1) / kSpot) + 1) * kSpot;
        hash = hash_of_bytes(named.tensor, start, std::min(kSpot, size - start), hash);
      }
    }
  }
  return hash;
}

std::vector<std::span<const std::byte>> ParameterSet::spots(std::uint64_t step) const {
  const std::size_t tensors = parameters_.size() + buffers_.size();
  std::vector<std::span<const std::byte>> found;
  for (std::size_t turn = step * kSpots; tensors > 0 && turn < (step + 1) * kSpots; ++turn) {
    const std::size_t index = turn % tensors;
    const at::Tensor& tensor =
        (index < parameters_.size() ? parameters_[index] : buffers_[index - parameters_.size()])
            .tensor;
    if (tensor.numel() > 0 && tensor.is_non_overlapping_and_dense()) {
      const std::size_t start =
          turn / tensors % (((tensor.nbytes() - 1) / kSpotBytes) + 1) * kSpotBytes;
      found.push_back(
          memory_of(tensor).subspan(start, std::min(kSpotBytes, tensor.nbytes() - start)));
    }
  }
  return found;
}

void ParameterSet::check_devices() const {
  for (const UniqueTensors* list : {&parameters_, &buffers_}) {
    for (const auto& [name, tensor] : *list) {
      if (tensor.device() != device_) {
        fail("DetDDP: \"", name, "\" was moved to ", tensor.device(),
             " after wrapping; leave the module on the job's device, ", device_);
      }
    }
  }
}

}  // namespace detddp::detail
