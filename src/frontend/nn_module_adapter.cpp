#include "frontend/nn_module_adapter.h"

#include <detddp/adapters.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>
#include <utility>

#include "engine/member_snapshot.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

using torch::nn::Module;

// Reads the protected list, since named_parameters() would copy every name on every step.
struct OwnParameters : Module {
  static const auto& of(const Module& module) { return module.*&OwnParameters::parameters_; }
};

std::vector<const void*> structure_of(const Module& module) {
  std::vector<const void*> members;
  for (const ModulePtr& child : module.children()) {
    members.push_back(child.get());
  }
  for (const auto& parameter : OwnParameters::of(module)) {
    members.push_back(parameter->unsafeGetTensorImpl());
  }
  return members;
}

template <typename Visit>
void if_embedding(const NamedModule& layer, const Visit& visit) {
  if (const auto* embedding = layer.module->as<torch::nn::Embedding>()) {
    visit(*embedding);
  } else if (const auto* bag = layer.module->as<torch::nn::EmbeddingBag>()) {
    visit(*bag);
  }
}

void refuse_max_norm(const NamedModule& layer) {
  if_embedding(layer, [&](const auto& embedding) {
    if (embedding.options.max_norm()) {
      fail("DetDDP: the embedding \"", layer.name, "\" has max_norm, so its forward writes to ",
           "weights that the replicas share; drop the option, and renorm_ them after each step");
    }
  });
}

}  // namespace

NnModuleAdapter::NnModuleAdapter(ModuleParts parts, Factory factory)
    : parts_(std::move(parts)), members_(parts_), factory_(std::move(factory)) {
  if (const auto* adapter = root().as<ScriptAdapter>()) {
    refuse_forks(adapter->script());
    script_.emplace(adapter->script(), /*tensor_writes=*/false);
  }
  for (const NamedModule& layer : parts_.modules) {
    has_user_code_ |= is_user_code(*layer.module);
    refuse_max_norm(layer);
    if_embedding(layer, [&](const auto& embedding) {
      if (embedding.options.sparse()) {
        sparse_weights_.push_back(embedding.weight);
      }
    });
    if (const auto options = LayerOptions::of(*layer.module)) {
      options_.push_back({structure_.size(), *options, {}});
    }
    structure_.push_back(structure_of(*layer.module));
  }
}

bool NnModuleAdapter::has_sparse_gradient(const at::Tensor& parameter) const {
  return std::ranges::any_of(sparse_weights_,
                             [&](const at::Tensor& weight) { return weight.is_same(parameter); });
}

std::vector<bool> NnModuleAdapter::modes() const {
  std::vector<bool> training;
  training.reserve(parts_.modules.size());
  for (const NamedModule& layer : parts_.modules) {
    training.push_back(layer.module->is_training());
  }
  return training;
}

// train() reaches a module's children too, but they come later in the list and are put right then.
void NnModuleAdapter::set_modes(const std::vector<bool>& training) {
  for (std::size_t index = 0; index < parts_.modules.size(); ++index) {
    if (Module& module = *parts_.modules[index].module; module.is_training() != training[index]) {
      module.train(training[index]);
    }
  }
}

void NnModuleAdapter::check_structure() const {
  if (const std::string changed = script_ ? script_->changed() : ""; !changed.empty()) {
    fail("DetDDP: the TorchScript attribute \"", changed,
         "\" was set after wrapping, and the copies ",
         "would not follow; pass it to forward, or make it a buffer and change that in place");
  }
  for (std::size_t index = 0; index < structure_.size(); ++index) {
    const auto& [name, module] = parts_.modules[index];
    if (structure_of(*module) != structure_[index]) {
      fail("DetDDP: a submodule or parameter of ", submodule(name),
           " was added, removed or replaced after wrapping; wrap the changed module anew");
    }
  }
}

// Only on a change, since a callback may have set the copies' options itself.
void NnModuleAdapter::pass_on_options(std::span<ModuleAdapter* const> copies) {
  for (auto& [index, options, passed_on] : options_) {
    if (std::ranges::equal(options.bytes, passed_on)) {
      continue;
    }
    refuse_max_norm(parts_.modules[index]);
    for (ModuleAdapter* copy : copies) {
      options.copy(*parts_.modules[index].module,
                   *static_cast<NnModuleAdapter*>(copy)->parts_.modules[index].module);
    }
    passed_on.assign(options.bytes.begin(), options.bytes.end());
  }
}

ModuleAdapter::Replication NnModuleAdapter::replicate(c10::Device device) const {
  std::string obstacle;
  std::optional<ModuleParts> copy =
      factory_ ? build_like(parts_, factory_) : clone_of(parts_, obstacle);
  if (!copy) {
    return {.obstacle = concat("the module ", root().name(), " ", obstacle),
            .remedy = "pass a factory, as in DetDDP(job, [] { return Net(); })"};
  }
  if (factory_) {
    refuse_reuse(*copy, parts_of_copies_);
  }
  if (!device.is_cpu()) {
    copy->root()->to(device);
  }
  return {.copy = std::make_unique<NnModuleAdapter>(std::move(*copy))};
}

}  // namespace detddp::detail
