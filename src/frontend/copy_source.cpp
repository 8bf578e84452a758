#include "frontend/copy_source.h"

#include <c10/util/Type.h>

#include <unordered_map>

#include "engine/parameter_set.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

namespace nn = torch::nn;

std::string type_of(const nn::Module& module) { return c10::demangle(typeid(module).name()); }

// These return how a copy differs from the original, or nothing.

std::string difference(const NamedModule& copy, const NamedModule& original) {
  const nn::Module& copied = *copy.module;
  const nn::Module& wrapped = *original.module;
  if (&copied == &wrapped) {
    return concat("shares the module \"", original.name, "\" with the wrapped one");
  }
  return typeid(copied) == typeid(wrapped)
             ? ""
             : concat("has a ", type_of(copied), " in place of a ", type_of(wrapped));
}

std::string difference(const NamedTensor& copy, const NamedTensor& original) {
  if (copy.tensor.is_same(original.tensor)) {
    return concat("shares the tensor \"", original.name, "\" with the wrapped module");
  }
  return copy.tensor.sizes() == original.tensor.sizes()
             ? ""
             : concat("has \"", original.name, "\" of shape ", copy.tensor.sizes(), ", not ",
                      original.tensor.sizes());
}

template <typename Named>
std::string difference(const char* kind, const std::vector<Named>& copy,
                       const std::vector<Named>& original) {
  for (std::size_t i = 0; i < original.size(); ++i) {
    if (i == copy.size() || copy[i].name != original[i].name) {
      return concat("has no ", kind, " \"", original[i].name,
                    "\" where the wrapped module has one");
    }
    if (std::string found = difference(copy[i], original[i]); !found.empty()) {
      return found;
    }
  }
  return copy.size() == original.size()
             ? ""
             : concat("has an extra ", kind, " \"", copy[original.size()].name, "\"");
}

std::string extra_tie(const std::vector<NamedTensor>& copy, const UniqueTensors& of_original) {
  const UniqueTensors own(copy);
  std::unordered_map<std::size_t, std::size_t> counterpart;
  for (std::size_t i = 0; i < copy.size(); ++i) {
    const std::size_t index = of_original.index_of[i];
    if (counterpart.emplace(own.index_of[i], index).first->second != index) {
      return concat("ties \"", copy[i].name, "\" to \"", own[own.index_of[i]].name,
                    "\", which the wrapped module does not");
    }
  }
  return {};
}

std::string difference(const ModuleParts& copy, const ModuleParts& original) {
  for (const std::string& found : {difference("submodule", copy.modules, original.modules),
                                   difference("parameter", copy.parameters, original.parameters),
                                   difference("buffer", copy.buffers, original.buffers)}) {
    if (!found.empty()) {
      return found;
    }
  }
  return extra_tie(copy.parameters, UniqueTensors(original.parameters));
}

// clone() undoes `head->weight = embedding->weight`, and the copy would silently compute with the
// weight that was meant to be replaced.
void restore_assigned_ties(const ModuleParts& copy, const ModuleParts& original) {
  std::unordered_map<const void*, at::Tensor> counterpart;
  for (std::size_t i = 0; i < copy.parameters.size(); ++i) {
    counterpart.emplace(original.parameters[i].tensor.unsafeGetTensorImpl(),
                        copy.parameters[i].tensor);
  }
  for (std::size_t i = 0; i < copy.modules.size(); ++i) {
    if (const at::Tensor* weight = weight_member(*original.modules[i].module)) {
      if (const auto found = counterpart.find(weight->unsafeGetTensorImpl());
          found != counterpart.end()) {
        *weight_member(*copy.modules[i].module) = found->second;
      }
    }
  }
}

}  // namespace

ModuleParts build_like(const ModuleParts& original, const Factory& factory) {
  const ModulePtr module = factory();
  if (!module) {
    fail("DetDDP: the factory returned an empty holder; it must return a new module on every call");
  }
  ModuleParts parts(module);
  if (const std::string found = difference(parts, original); !found.empty()) {
    fail("DetDDP: the factory's module ", found,
         "; it must build the same model, from new parts, on every call");
  }
  restore_assigned_ties(parts, original);
  return parts;
}

void refuse_reuse(const ModuleParts& copy, std::unordered_set<const void*>& earlier) {
  std::unordered_set<const void*> own;
  const auto add = [&](const void* part, const std::string& name) {
    if (earlier.contains(part)) {
      fail("DetDDP: the factory returned the same ", name.empty() ? "module" : '"' + name + '"',
           " twice, and threads would race on it; it must build new parts on every call");
    }
    own.insert(part);
  };
  for (const auto& [name, module] : copy.modules) {
    add(module.get(), name);
  }
  for (const auto* list : {&copy.parameters, &copy.buffers}) {
    for (const auto& [name, tensor] : *list) {
      add(tensor.unsafeGetTensorImpl(), name);
    }
  }
  earlier.merge(own);
}

std::optional<ModuleParts> clone_of(const ModuleParts& original, std::string& obstacle) {
  ModulePtr module;
  try {
    module = original.root()->clone();
  } catch (const c10::Error& error) {
    // Most modules simply have no clone(), which LibTorch explains at length.
    const bool has_none = error.msg().starts_with("clone() has not been implemented");
    obstacle = has_none ? "cannot be cloned" : concat("cannot be cloned (", error.msg(), ")");
    return std::nullopt;
  }
  ModuleParts parts(module);
  if (const std::string found = difference(parts, original); !found.empty()) {
    obstacle = "has a clone that " + found;
    return std::nullopt;
  }
  restore_assigned_ties(parts, original);
  return parts;
}

}  // namespace detddp::detail
