#include "frontend/copy_source.h"

#include <c10/util/Type.h>

#include <unordered_map>

#include "support/error.h"

namespace detddp::detail {
namespace {

namespace nn = torch::nn;

std::string type_of(const nn::Module& module) { return c10::demangle(typeid(module).name()); }

// These return how a copy differs from the master, or nothing.

std::string difference(const NamedModule& copy, const NamedModule& master) {
  const nn::Module& copied = *copy.module;
  const nn::Module& original = *master.module;
  if (&copied == &original) {
    return concat("shares the module \"", master.name, "\" with the wrapped one");
  }
  return typeid(copied) == typeid(original)
             ? ""
             : concat("has a ", type_of(copied), " in place of a ", type_of(original));
}

std::string difference(const NamedTensor& copy, const NamedTensor& master) {
  if (copy.tensor.is_same(master.tensor)) {
    return concat("shares the tensor \"", master.name, "\" with the wrapped module");
  }
  return copy.tensor.sizes() == master.tensor.sizes()
             ? ""
             : concat("has \"", master.name, "\" of shape ", copy.tensor.sizes(), ", not ",
                      master.tensor.sizes());
}

template <typename Named>
std::string difference(const char* kind, const std::vector<Named>& copy,
                       const std::vector<Named>& master) {
  for (std::size_t i = 0; i < master.size(); ++i) {
    if (i == copy.size() || copy[i].name != master[i].name) {
      return concat("has no ", kind, " \"", master[i].name, "\" where the wrapped module has one");
    }
    if (std::string found = difference(copy[i], master[i]); !found.empty()) {
      return found;
    }
  }
  return copy.size() == master.size()
             ? ""
             : concat("has an extra ", kind, " \"", copy[master.size()].name, "\"");
}

std::string extra_tie(const std::vector<NamedTensor>& copy, const UniqueTensors& of_master) {
  const UniqueTensors own(copy);
  std::unordered_map<std::size_t, std::size_t> counterpart;
  for (std::size_t i = 0; i < copy.size(); ++i) {
    const std::size_t index = of_master.index_of[i];
    if (counterpart.emplace(own.index_of[i], index).first->second != index) {
      return concat("ties \"", copy[i].name, "\" to \"", own[own.index_of[i]].name,
                    "\", which the wrapped module does not");
    }
  }
  return {};
}

std::string difference(const ModuleParts& copy, const Master& master) {
  for (const std::string& found :
       {difference("submodule", copy.modules, master.parts().modules),
        difference("parameter", copy.parameters, master.parts().parameters),
        difference("buffer", copy.buffers, master.parts().buffers)}) {
    if (!found.empty()) {
      return found;
    }
  }
  return extra_tie(copy.parameters, master.parameters());
}

// clone() undoes `head->weight = embedding->weight`, and the copy would silently compute with the
// weight that was meant to be replaced.
void restore_assigned_ties(const ModuleParts& copy, const Master& master) {
  std::unordered_map<const void*, at::Tensor> counterpart;
  for (std::size_t i = 0; i < copy.parameters.size(); ++i) {
    counterpart.emplace(master.parts().parameters[i].tensor.unsafeGetTensorImpl(),
                        copy.parameters[i].tensor);
  }
  for (std::size_t i = 0; i < copy.modules.size(); ++i) {
    if (const at::Tensor* weight = weight_member(*master.parts().modules[i].module)) {
      if (const auto found = counterpart.find(weight->unsafeGetTensorImpl());
          found != counterpart.end()) {
        *weight_member(*copy.modules[i].module) = found->second;
      }
    }
  }
}

}  // namespace

ModuleParts build_like(const Master& master, const Factory& factory) {
  const ModulePtr module = factory();
  if (!module) {
    fail("DetDDP: the factory returned an empty holder; it must return a new module on every call");
  }
  ModuleParts parts(module);
  if (const std::string found = difference(parts, master); !found.empty()) {
    fail("DetDDP: the factory's module ", found,
         "; it must build the same model, from new parts, on every call");
  }
  restore_assigned_ties(parts, master);
  return parts;
}

std::optional<ModuleParts> clone_of(const Master& master, std::string& obstacle) {
  ModulePtr module;
  try {
    module = master.root()->clone();
  } catch (const c10::Error& error) {
    // Most modules simply have no clone(), which LibTorch explains at length.
    const bool has_none = error.msg().starts_with("clone() has not been implemented");
    obstacle = has_none ? "cannot be cloned" : concat("cannot be cloned (", error.msg(), ")");
    return std::nullopt;
  }
  ModuleParts parts(module);
  if (const std::string found = difference(parts, master); !found.empty()) {
    obstacle = "has a clone that " + found;
    return std::nullopt;
  }
  restore_assigned_ties(parts, master);
  return parts;
}

}  // namespace detddp::detail
