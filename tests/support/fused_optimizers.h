#pragma once

// Each rule of `DetDDP::step`, and weights of awkward shapes to try it on.

#include "support/models.h"

namespace detddp::test {

namespace optim = torch::optim;
using Tensors = std::vector<at::Tensor>;
using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;

template <typename Optimizer, typename Options>
MakeOptimizer maker(const Options& options) {
  return [=](const Tensors& weights) { return std::make_unique<Optimizer>(weights, options); };
}

inline std::vector<MakeOptimizer> fused_optimizers() {
  return {
      maker<optim::SGD>(optim::SGDOptions(0.1)),
      maker<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.3).weight_decay(0.1)),
      maker<optim::SGD>(optim::SGDOptions(0.1).momentum(0.8).nesterov(true)),
      maker<optim::Adam>(optim::AdamOptions(0.1)),
      maker<optim::Adam>(optim::AdamOptions(0.1).weight_decay(0.2).amsgrad(true).betas({0.7, 0.6})),
      maker<optim::AdamW>(optim::AdamWOptions(0.1).weight_decay(0.2).eps(0.01))};
}

struct Weights : nn::Module {
  explicit Weights(at::ScalarType type) {
    for (const auto& sizes : std::vector<std::vector<std::int64_t>>{{}, {0}, {17}, {331, 607}}) {
      register_parameter(std::to_string(parameters().size()), torch::randn(sizes).to(type));
    }
    register_parameter("channels_last",
                       torch::randn({4, 3, 5, 2}).to(type).to(at::MemoryFormat::ChannelsLast));
  }
};

// The third parameter sits out one step.
inline void set_gradients(const nn::Module& module, std::uint64_t step) {
  const RandomScope scope(StreamKey{.epoch = step});
  const Tensors weights = module.parameters();
  for (std::size_t index = 0; index < weights.size(); ++index) {
    const at::Tensor gradient = torch::randn(weights[index].sizes()).to(at::kBFloat16);
    weights[index].mutable_grad() =
        step == 1 && index == 2 ? at::Tensor() : gradient.to(weights[index].options());
  }
}

}  // namespace detddp::test
