#pragma once

#include <torch/nn/module.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "frontend/script_state.h"
#include "support/fields.h"

namespace detddp::detail {

using ModulePtr = std::shared_ptr<torch::nn::Module>;

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

struct NamedModule {
  std::string name;
  ModulePtr module;
};

/// A module's parts in LibTorch's order, under their full names. A tied one is there under each.
struct ModuleParts {
  explicit ModuleParts(const ModulePtr& root);

  std::vector<NamedModule> modules;
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> buffers;
};

/// The `weight` member of a linear, embedding or convolution layer, or null. People tie layers by
/// assigning to it, which changes what the layer computes with and no registered name.
at::Tensor* weight_member(torch::nn::Module& module);

/// A list of tensors without its repeats.
struct UniqueTensors {
  explicit UniqueTensors(const std::vector<NamedTensor>& all);

  std::size_t size() const { return tensors.size(); }
  const NamedTensor& operator[](std::size_t index) const { return tensors[index]; }

  std::vector<NamedTensor> tensors;
  /// By position in the full list.
  std::vector<std::size_t> index_of;
};

/// The buffers of one normalisation layer, as indices of the master's.
struct RunningStatistics {
  std::size_t mean;
  std::size_t variance;
  std::optional<std::size_t> batches;
};

/// The user's module, which holds the weights and gets the gradients.
class Master {
 public:
  /// Throws `Error` if the module cannot be replicated, or is not on `device`.
  Master(const ModulePtr& root, c10::Device device);

  const ModulePtr& root() const { return parts_.modules.front().module; }
  const ModuleParts& parts() const { return parts_; }
  const UniqueTensors& parameters() const { return parameters_; }
  const UniqueTensors& buffers() const { return buffers_; }
  const std::vector<RunningStatistics>& statistics() const { return statistics_; }
  bool expects_sparse_gradient(std::size_t parameter) const { return sparse_[parameter]; }

  /// Each tensor's dtype, shape and strides.
  Fields fields() const;

  /// A hash of a few bytes of every tensor. Successive values of `turn` cover all of them. On a
  /// GPU, where the host must wait for the bytes, most turns give 0.
  std::uint64_t spot_check(std::uint64_t turn) const;

  /// Throws `Error` if a submodule or parameter was added, removed, replaced or moved to another
  /// device since construction.
  void check_structure() const;

 private:
  void inspect(const NamedModule& layer);

  c10::Device device_;
  ModuleParts parts_;
  UniqueTensors parameters_;
  UniqueTensors buffers_;
  std::vector<RunningStatistics> statistics_;
  std::vector<bool> sparse_;
  std::optional<ScriptState> script_;
  /// By module: its `weight_member`, and then that one's tensor, its children and its parameters.
  std::vector<const at::Tensor*> weight_members_;
  std::vector<std::vector<const void*>> members_;
};

}  // namespace detddp::detail
