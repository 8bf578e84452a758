#pragma once

#include <detddp/state_dict.h>
#include <torch/arg.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <functional>
#include <memory>

namespace detddp {

/// Tells a `Checkpoint` where an optimizer of your own keeps its state. One that overrides `save`
/// and `load`, or derives from `Stateful`, needs none for its members.
struct OptimizerAdapter {
  using MakeState = std::unique_ptr<torch::optim::OptimizerParamState> (*)();

  /// Adds the optimizer's members, as `Stateful::state_dict` does.
  TORCH_ARG(std::function<void(StateDict&)>, members);

 public:
  /// The type of the entries in `Optimizer::state()`. It overrides both forms of `serialize`.
  template <std::derived_from<torch::optim::OptimizerParamState> State>
  OptimizerAdapter& param_state() {
    make_state_ = []() -> std::unique_ptr<torch::optim::OptimizerParamState> {
      return std::make_unique<State>();
    };
    return *this;
  }
  MakeState make_state() const { return make_state_; }

 private:
  MakeState make_state_ = nullptr;
};

}  // namespace detddp
