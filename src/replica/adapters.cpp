#include <detddp/adapters.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "support/error.h"

namespace detddp {
namespace {

// The attributes of one script module, as they were before a call.
struct Attributes {
  c10::intrusive_ptr<c10::ivalue::Object> object;
  std::vector<c10::IValue> values;
};

bool is_unchanged(const c10::IValue& before, const c10::IValue& after) {
  return before.isSameIdentity(after) || before.is(after) ||
         (before.isString() && after.isString() && before == after);
}

// Returns the name of one that had changed, or nothing.
std::string put_back(const std::vector<Attributes>& modules) {
  std::string changed;
  for (const auto& [object, values] : modules) {
    for (std::size_t slot = 0; slot < values.size(); ++slot) {
      if (!is_unchanged(values[slot], object->getSlot(slot))) {
        changed = object->type()->getAttributeName(slot);
        object->setSlot(slot, values[slot]);
      }
    }
  }
  return changed;
}

std::string name_of_script(const torch::jit::Module& script) {
  try {
    return script.type()->repr_str();
  } catch (const c10::Error&) {
    detail::fail("DetDDP: the TorchScript module is empty; load it with torch::jit::load");
  }
}

}  // namespace

ScriptAdapter::ScriptAdapter(const torch::jit::Module& script)
    : Module(name_of_script(script)), script_(script) {
  // Before there are children, which have modes of their own.
  Module::train(script.is_training());
  for (const auto& parameter : script.named_parameters(/*recurse=*/false)) {
    register_parameter(parameter.name, parameter.value, parameter.value.requires_grad());
  }
  for (const auto& buffer : script.named_buffers(/*recurse=*/false)) {
    register_buffer(buffer.name, buffer.value);
  }
  for (const auto& child : script.named_children()) {
    register_module(child.name, std::make_shared<ScriptAdapter>(child.value));
  }
}

c10::IValue ScriptAdapter::run(const std::string& method, std::vector<c10::IValue> inputs,
                               const torch::jit::Kwargs& named) {
  std::vector<Attributes> before;
  for (const torch::jit::Module& module : script_.modules()) {
    before.push_back({module._ivalue(), module._ivalue()->slots()});
  }
  const torch::jit::GraphOptimizerEnabledGuard unoptimized(false);
  c10::IValue result;
  try {
    result = script_.get_method(method)(std::move(inputs), named);
  } catch (...) {
    put_back(before);
    throw;
  }
  if (const std::string changed = put_back(before); !changed.empty()) {
    detail::fail("the TorchScript module assigned to its attribute \"", changed, "\", which each ",
                 "thread's copy would keep for itself; make it a buffer, and change it in place");
  }
  return result;
}

void ScriptAdapter::train(bool on) {
  Module::train(on);
  if (script_.hasattr("training")) {
    script_.setattr("training", on);
  }
}

// Unlike deepcopy(), clone() compiles the methods afresh, whatever the original has already run.
std::shared_ptr<torch::nn::Module> ScriptAdapter::clone(
    const std::optional<c10::Device>& device) const {
  const at::NoGradGuard no_grad;
  auto copy = std::make_shared<ScriptAdapter>(script_.clone());
  const std::vector<at::Tensor> originals = parameters();
  const std::vector<at::Tensor> copies = copy->parameters();
  for (std::size_t index = 0; index < copies.size(); ++index) {
    copies[index].set_requires_grad(originals[index].requires_grad());
  }
  if (device) {
    copy->to(*device);
  }
  return copy;
}

AnyAdapter::AnyAdapter(torch::nn::AnyModule any) : Module("AnyModule"), any_(std::move(any)) {
  if (any_.is_empty()) {
    detail::fail("DetDDP: the AnyModule is empty; give it a module first");
  }
  register_module("module", any_.ptr());
}

std::shared_ptr<torch::nn::Module> AnyAdapter::clone(
    const std::optional<c10::Device>& device) const {
  return std::make_shared<AnyAdapter>(any_.clone(device));
}

}  // namespace detddp
