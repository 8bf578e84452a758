#include "frontend/script_state.h"

#include <c10/util/hash.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <bit>

#include "support/error.h"

namespace detddp::detail {
namespace {

std::uint64_t hash_attribute(const c10::IValue& value, bool tensor_writes) {
  std::uint64_t hash = 0;
  const auto add = [&](const c10::IValue& item) {
    hash = c10::hash_combine(hash, hash_attribute(item, tensor_writes) + 1);
  };
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    const bool versioned = tensor_writes && tensor.defined() && !tensor.is_inference();
    hash = c10::get_hash(tensor.unsafeGetTensorImpl(), versioned ? tensor._version() : 0);
  } else if (value.isList()) {
    std::ranges::for_each(value.toListRef(), add);
  } else if (value.isTuple()) {
    std::ranges::for_each(value.toTupleRef().elements(), add);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      add(entry.key());
      add(entry.value());
    }
  } else if (value.isDouble()) {
    hash = std::bit_cast<std::uint64_t>(value.toDouble());
  } else if (value.isInt() || value.isBool() || value.isString()) {
    hash = c10::IValue::hash(value) + 1;
  } else if (value.isPtrType()) {
    hash = c10::get_hash(value.internalToPointer());
  }
  return hash;
}

}  // namespace

ScriptState::ScriptState(const torch::jit::Module& script, bool tensor_writes) {
  for (const torch::jit::Module& module : script.modules()) {
    const c10::ClassTypePtr type = module.type();
    for (std::size_t slot = 0; slot < type->numAttributes(); ++slot) {
      if (type->getAttributeName(slot) != "training") {
        const bool writes = tensor_writes && !type->is_parameter(slot) && !type->is_buffer(slot);
        const c10::IValue& value = module._ivalue()->getSlot(slot);
        attributes_.push_back(
            {module._ivalue(), slot, writes, value, hash_attribute(value, writes)});
      }
    }
  }
}

std::string ScriptState::changed() const {
  for (const Attribute& attribute : attributes_) {
    if (hash_attribute(attribute.owner->getSlot(attribute.slot), attribute.tensor_writes) !=
        attribute.hash) {
      return attribute.owner->type()->getAttributeName(attribute.slot);
    }
  }
  return {};
}

void refuse_forks(const torch::jit::Module& script) {
  for (const torch::jit::Method& method : script.get_methods()) {
    const std::shared_ptr<torch::jit::Graph> graph = method.graph()->copy();
    torch::jit::Inline(*graph);
    if (!torch::jit::findAllNodes(*graph, c10::prim::fork, /*recurse=*/true).empty()) {
      fail("DetDDP: the TorchScript method \"", method.name(),
           "\" uses torch.jit.fork, whose threads ",
           "would change the bits; call the function directly");
    }
  }
}

}  // namespace detddp::detail
