#pragma once

// `torch::jit::Module` and `torch::nn::AnyModule` are not `torch::nn::Module`s. `DetDDP` takes
// either as it is, and its `module()` and its replicas are these adapters.

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/container/any.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace detddp {

/// A TorchScript module's own parameters, buffers and submodules, under their own names.
///
/// It runs without TorchScript's optimizer, whose first runs have other bits than later ones.
class ScriptAdapter : public torch::nn::Module {
 public:
  explicit ScriptAdapter(const torch::jit::Module& script);

  /// Runs `forward`, and converts its result.
  template <typename Result = at::Tensor, typename... Args>
  Result forward(Args&&... args) {
    return run("forward", {c10::IValue(std::forward<Args>(args))...}).template to<Result>();
  }

  /// Runs any method. Throws `Error` if it changes an attribute, which would differ between the
  /// copies; a buffer may be changed in place.
  c10::IValue run(const std::string& method, std::vector<c10::IValue> inputs,
                  const torch::jit::Kwargs& named = {});

  /// It shares this adapter's weights, so saving it saves the trained ones.
  const torch::jit::Module& script() const { return script_; }

  void train(bool on = true) override;
  bool is_training() const noexcept override;
  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<c10::Device>& device = std::nullopt) const override;

 private:
  torch::jit::Module script_;
};

/// Holds an `AnyModule`'s module as the submodule "module".
class AnyAdapter : public torch::nn::Module {
 public:
  explicit AnyAdapter(torch::nn::AnyModule any);

  template <typename Result = at::Tensor, typename... Args>
  Result forward(Args&&... args) {
    return any_.forward<Result>(std::forward<Args>(args)...);
  }

  torch::nn::AnyModule& any() { return any_; }

  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<c10::Device>& device = std::nullopt) const override;

 private:
  torch::nn::AnyModule any_;
};

}  // namespace detddp
