#include "engine/parameter_set.h"

#include <detddp/adapters.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <algorithm>
#include <unordered_map>

#include "support/dense.h"
#include "support/error.h"
#include "support/hash.h"

namespace detddp::detail {
namespace {

using torch::nn::Module;

std::string join(const std::string& prefix, const std::string& name) {
  return prefix.empty() ? name : prefix + "." + name;
}

void collect(const NamedModule& layer, ModuleParts& parts) {
  parts.modules.push_back(layer);
  for (const auto& parameter : layer.module->named_parameters(/*recurse=*/false)) {
    parts.parameters.push_back({join(layer.name, parameter.key()), parameter.value()});
  }
  for (const auto& buffer : layer.module->named_buffers(/*recurse=*/false)) {
    parts.buffers.push_back({join(layer.name, buffer.key()), buffer.value()});
  }
  for (const auto& child : layer.module->named_children()) {
    collect({join(layer.name, child.key()), child.value()}, parts);
  }
}

// Reads the protected list, since named_parameters() would copy every name on every step.
struct OwnParameters : Module {
  static const auto& of(const Module& module) { return module.*&OwnParameters::parameters_; }
};

std::vector<const void*> members_of(const Module& module, const at::Tensor* weight) {
  std::vector<const void*> members{weight != nullptr ? weight->unsafeGetTensorImpl() : nullptr};
  for (const ModulePtr& child : module.children()) {
    members.push_back(child.get());
  }
  for (const auto& parameter : OwnParameters::of(module)) {
    members.push_back(parameter->unsafeGetTensorImpl());
  }
  return members;
}

std::optional<std::size_t> find(const UniqueTensors& list, const at::Tensor* tensor) {
  const auto found = std::ranges::find_if(list.tensors, [&](const NamedTensor& named) {
    return tensor != nullptr && named.tensor.is_same(*tensor);
  });
  return found != list.tensors.end() ? std::optional<std::size_t>(found - list.tensors.begin())
                                     : std::nullopt;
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

template <typename... Layers>
at::Tensor* weight_of_any(Module& module) {
  at::Tensor* weight = nullptr;
  ((weight = module.as<Layers>() != nullptr ? &module.as<Layers>()->weight : weight), ...);
  return weight;
}

}  // namespace

at::Tensor* weight_member(Module& module) {
  namespace nn = torch::nn;
  return weight_of_any<nn::LinearImpl, nn::EmbeddingImpl, nn::EmbeddingBagImpl, nn::Conv1dImpl,
                       nn::Conv2dImpl, nn::Conv3dImpl, nn::ConvTranspose1dImpl,
                       nn::ConvTranspose2dImpl, nn::ConvTranspose3dImpl>(module);
}

ModuleParts::ModuleParts(const ModulePtr& root) { collect({"", root}, *this); }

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

Master::Master(const ModulePtr& root, c10::Device device)
    : device_(device),
      parts_(root),
      parameters_(parts_.parameters),
      buffers_(parts_.buffers),
      sparse_(parameters_.size()) {
  for (const auto* list : {&parameters_, &buffers_}) {
    for (const auto& [name, tensor] : list->tensors) {
      if (tensor.device() != device || tensor.layout() != at::kStrided || !tensor.is_leaf()) {
        fail("DetDDP: \"", name, "\" is a ", tensor.is_leaf() ? "" : "computed ", tensor.toString(),
             "; parameters and buffers must be dense tensors with no grad_fn, on ", device);
      }
    }
  }
  if (const auto* adapter = root->as<ScriptAdapter>()) {
    refuse_forks(adapter->script());
    script_.emplace(adapter->script(), /*tensor_writes=*/false);
  }
  for (const NamedModule& layer : parts_.modules) {
    inspect(layer);
    weight_members_.push_back(weight_member(*layer.module));
    members_.push_back(members_of(*layer.module, weight_members_.back()));
  }
}

void Master::inspect(const NamedModule& layer) {
  const auto inspect_embedding = [&](const auto* embedding) {
    if (embedding == nullptr) {
      return;
    }
    if (embedding->options.max_norm()) {
      fail("DetDDP: the embedding \"", layer.name, "\" has max_norm, so its forward writes to ",
           "weights that the replicas share; drop the option, and renorm_ them after each step");
    }
    if (const auto weight = find(parameters_, &embedding->weight)) {
      sparse_[*weight] = embedding->options.sparse();
    }
  };
  inspect_embedding(layer.module->as<torch::nn::EmbeddingImpl>());
  inspect_embedding(layer.module->as<torch::nn::EmbeddingBagImpl>());

  // By name, so that a user's own normalisation layers count too.
  const auto own = layer.module->named_buffers(/*recurse=*/false);
  const auto mean = find(buffers_, own.find("running_mean"));
  const auto variance = find(buffers_, own.find("running_var"));
  if (mean && variance &&
      std::ranges::find(statistics_, *mean, &RunningStatistics::mean) == statistics_.end()) {
    statistics_.push_back({*mean, *variance, find(buffers_, own.find("num_batches_tracked"))});
  }
}

Fields Master::fields() const {
  Fields fields;
  for (const auto* list : {&parameters_, &buffers_}) {
    for (const auto& [name, tensor] : list->tensors) {
      fields.push_back({concat('"', name, '"'), concat(tensor.scalar_type(), " ", tensor.sizes(),
                                                       " with strides ", tensor.strides())});
    }
  }
  return fields;
}

std::uint64_t Master::spot_check(std::uint64_t turn) const {
  constexpr std::size_t kSpot = 256;
  const std::uint64_t interval = device_.is_cpu() ? 1 : 64;
  if (turn % interval != 0) {
    return 0;
  }
  std::uint64_t hash = 0;
  for (const auto* list : {&parameters_, &buffers_}) {
    for (const NamedTensor& named : list->tensors) {
      if (named.tensor.numel() > 0 && named.tensor.is_non_overlapping_and_dense()) {
        const std::size_t size = named.tensor.nbytes();
        const std::size_t start = turn / interval % (((size - 1) / kSpot) + 1) * kSpot;
        hash = hash_of_bytes(named.tensor, start, std::min(kSpot, size - start), hash);
      }
    }
  }
  return hash;
}

void Master::check_structure() const {
  if (const std::string changed = script_ ? script_->changed() : ""; !changed.empty()) {
    fail("DetDDP: the TorchScript attribute \"", changed,
         "\" was set after wrapping, and the copies ",
         "would not follow; pass it to forward, or make it a buffer and change that in place");
  }
  for (const UniqueTensors* list : {&parameters_, &buffers_}) {
    for (const auto& [name, tensor] : list->tensors) {
      if (tensor.device() != device_) {
        fail("DetDDP: \"", name, "\" was moved to ", tensor.device(),
             " after wrapping; leave the module on the job's device, ", device_);
      }
    }
  }
  for (std::size_t index = 0; index < members_.size(); ++index) {
    const auto& [name, module] = parts_.modules[index];
    if (members_of(*module, weight_members_[index]) != members_[index]) {
      fail("DetDDP: a submodule or parameter of ",
           name.empty() ? "the module" : concat('"', name, '"'),
           " was added, removed or replaced after wrapping; wrap the changed module anew");
    }
  }
}

}  // namespace detddp::detail
