#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <vector>

#include "engine/module_adapter.h"

namespace detddp::detail {

using ModulePtr = std::shared_ptr<torch::nn::Module>;

struct NamedModule {
  std::string name;
  ModulePtr module;
};

/// A module's parts in LibTorch's order, under their full names. A tied one is there under each.
struct ModuleParts {
  explicit ModuleParts(const ModulePtr& module);

  const ModulePtr& root() const { return modules.front().module; }

  std::vector<NamedModule> modules;
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> buffers;
};

/// The `weight` member of a linear, embedding or convolution layer, or null. People tie layers by
/// assigning to it, which changes what the layer computes with and no registered name.
at::Tensor* weight_member(torch::nn::Module& module);

}  // namespace detddp::detail
