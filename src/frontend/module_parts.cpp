#include "frontend/module_parts.h"

#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

namespace detddp::detail {
namespace {

std::string dotted(const std::string& prefix, const std::string& name) {
  return prefix.empty() ? name : prefix + "." + name;
}

void collect(const NamedModule& layer, ModuleParts& parts) {
  parts.modules.push_back(layer);
  for (const auto& parameter : layer.module->named_parameters(/*recurse=*/false)) {
    parts.parameters.push_back({dotted(layer.name, parameter.key()), parameter.value()});
  }
  for (const auto& buffer : layer.module->named_buffers(/*recurse=*/false)) {
    parts.buffers.push_back({dotted(layer.name, buffer.key()), buffer.value()});
  }
  for (const auto& child : layer.module->named_children()) {
    collect({dotted(layer.name, child.key()), child.value()}, parts);
  }
}

template <typename... Layers>
at::Tensor* weight_of_any(torch::nn::Module& module) {
  at::Tensor* weight = nullptr;
  ((weight = module.as<Layers>() != nullptr ? &module.as<Layers>()->weight : weight), ...);
  return weight;
}

}  // namespace

at::Tensor* weight_member(torch::nn::Module& module) {
  namespace nn = torch::nn;
  return weight_of_any<nn::LinearImpl, nn::EmbeddingImpl, nn::EmbeddingBagImpl, nn::Conv1dImpl,
                       nn::Conv2dImpl, nn::Conv3dImpl, nn::ConvTranspose1dImpl,
                       nn::ConvTranspose2dImpl, nn::ConvTranspose3dImpl>(module);
}

ModuleParts::ModuleParts(const ModulePtr& module) { collect({"", module}, *this); }

}  // namespace detddp::detail
