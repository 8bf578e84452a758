#pragma once

#include <detddp/optimizer_adapter.h>

#include <map>
#include <string>
#include <vector>

#include "checkpoint/archive.h"
#include "engine/module_adapter.h"
#include "optim/optimizer_state.h"
#include "runtime/diagnostics.h"

namespace detddp::detail {

/// An optimizer in a checkpoint: LibTorch's by their fields, and any other through its adapter and
/// its own `save` and `load`.
class OptimizerPart {
 public:
  /// `key` starts all its keys. Throws `Error` if there is no way to restore its state.
  OptimizerPart(torch::optim::Optimizer& optimizer, OptimizerAdapter adapter, std::string key,
                Diagnostics& diagnostics);

  const torch::optim::Optimizer& optimizer() const { return *optimizer_; }
  /// `weights` are the checkpoint's parameters, by key. Loading adds those that the file's
  /// optimizer had and this one lacks, in their groups.
  void visit(Archive& archive, const std::vector<NamedTensor>& weights) const;

 private:
  using Groups = std::vector<torch::optim::OptimizerParamGroup>;

  std::string type_name() const;
  torch::serialize::OutputArchive own_save() const;
  bool has_unknown_state() const;

  Groups groups_in(const Archive& archive, const std::vector<NamedTensor>& weights) const;
  void visit_options(Archive& archive, const std::string& key,
                     torch::optim::OptimizerOptions& options) const;
  void visit_state(Archive& archive, const std::string& key, const at::Tensor& parameter) const;
  void visit_own_save(Archive& archive, const std::map<std::string, std::string>& numbers) const;

  torch::optim::Optimizer* optimizer_;
  OptimizerAdapter adapter_;
  std::string key_;
  Diagnostics* diagnostics_;
  /// Null unless its options are of LibTorch's.
  const OptimizerKind* kind_;
};

}  // namespace detddp::detail
