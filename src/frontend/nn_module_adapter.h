#pragma once

#include <optional>
#include <vector>

#include "engine/module_adapter.h"
#include "frontend/copy_source.h"
#include "frontend/layer_options.h"
#include "frontend/module_members.h"
#include "frontend/module_parts.h"
#include "frontend/script_state.h"

namespace detddp::detail {

/// A `torch::nn::Module`. TorchScript and `AnyModule` arrive as one, through <detddp/adapters.h>.
class NnModuleAdapter final : public ModuleAdapter {
 public:
  /// Without a factory, copies are clones. Throws `Error` if replicas could not share the module's
  /// weights or follow its random draws.
  explicit NnModuleAdapter(ModuleParts parts, Factory factory = {});

  torch::nn::Module& root() const { return *parts_.root(); }
  /// For when the copies are made, since a factory may hold a whole pretrained model.
  void release_factory() { factory_ = nullptr; }

  const std::vector<NamedTensor>& parameters() const override { return parts_.parameters; }
  const std::vector<NamedTensor>& buffers() const override { return parts_.buffers; }
  bool has_sparse_gradient(const at::Tensor& parameter) const override;
  bool is_training() const override { return root().is_training(); }
  std::vector<bool> modes() const override;
  void set_modes(const std::vector<bool>& training) override;
  void eval() override { root().eval(); }
  bool has_user_code() const override { return has_user_code_; }
  void check_structure() const override;
  const std::vector<MemberBytes>& plain_members() const override { return members_.plain(); }
  bool holds_other_parameters(const ModuleAdapter& copy) const override {
    return members_.parameters() != static_cast<const NnModuleAdapter&>(copy).members_.parameters();
  }
  std::vector<at::Tensor> buffer_members() const override { return members_.buffer_members(); }
  void set_buffer_members(const std::vector<at::Tensor>& values) override {
    members_.set_buffer_members(values);
  }
  std::vector<AssignedBuffer> take_assigned_buffers() override {
    return members_.take_assigned_buffers();
  }
  void pass_on_options(std::span<ModuleAdapter* const> copies) override;
  Replication replicate(c10::Device device) const override;

 private:
  struct FollowedOptions {
    std::size_t module;
    LayerOptions options;
    /// The bytes that the copies last got.
    std::vector<std::byte> passed_on;
  };

  ModuleParts parts_;
  ModuleMembers members_;
  Factory factory_;
  mutable std::unordered_set<const void*> parts_of_copies_;
  std::vector<at::Tensor> sparse_weights_;
  std::optional<ScriptState> script_;
  std::vector<FollowedOptions> options_;
  bool has_user_code_ = false;
  /// By module: its children and its parameters.
  std::vector<std::vector<const void*>> structure_;
};

}  // namespace detddp::detail
