#include <detddp/adapters.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "frontend/script_state.h"
#include "support/error.h"

namespace detddp {
namespace {

std::string name_of_script(const torch::jit::Module& script) {
  try {
    return script.type()->name().value_or(c10::QualifiedName("TorchScript")).name();
  } catch (const c10::Error&) {
    detail::fail("DetDDP: the TorchScript module is empty; load it with torch::jit::load");
  }
}

}  // namespace

ScriptAdapter::ScriptAdapter(const torch::jit::Module& script)
    : Module(name_of_script(script)), script_(script) {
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
  const detail::ScriptState before(script_, /*tensor_writes=*/true);
  const torch::jit::GraphOptimizerEnabledGuard unoptimized(false);
  c10::IValue result = script_.get_method(method)(std::move(inputs), named);
  if (const std::string changed = before.changed(); !changed.empty()) {
    detail::fail("the TorchScript module changed its attribute \"", changed, "\", which each ",
                 "thread's copy would keep for itself; make it a buffer, and change it in place");
  }
  return result;
}

// A frozen module has no mode.
bool ScriptAdapter::is_training() const noexcept {
  return script_.hasattr("training") ? script_.is_training() : Module::is_training();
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
