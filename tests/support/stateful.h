#pragma once

#include "support/reference.h"

namespace detddp::test {

/// Uses each kind of state that a replica has its own of, inside and outside a recomputed block.
struct Stateful : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    usage.add_(x.detach().sum(0));
    low = x.detach().amin(0).minimum(low);
    const auto block = [this](const at::Tensor& y) {
      return torch::dropout(norm(layer(y)), 0.3, true);
    };
    return recompute(block, x).tanh() + usage.clone();
  }

  nn::Linear layer = register_module("layer", nn::Linear(kFeatures, kFeatures));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(kFeatures));
  at::Tensor usage = register_buffer("usage", torch::zeros({kFeatures}));
  at::Tensor low = register_buffer("low", torch::zeros({kFeatures}));
};

struct StatefulRun {
  std::shared_ptr<Stateful> module;
  /// In this process, of `forward_backward`.
  int trials = 0;
};

/// Two steps in each form, the drop-in one with the global view.
inline StatefulRun train_stateful(const Job& job) {
  DetDDP ddp(
      job, [] { return std::make_shared<Stateful>(); },
      DetDDPOptions()
          .combine("usage", Combine::Sum)
          .combine("low", Combine::Min)
          .global_view(true));
  torch::optim::SGD optimizer(ddp.parameters(), 0.01);
  int trials = 0;
  for (int step = 0; step < 2; ++step) {
    const auto [data, target] = random_examples(20);
    optimizer.zero_grad();
    ddp.forward_backward(scatter(job, data, target), [&](auto& replica, const Example& shard) {
      if (replica.is_trial()) {
        ++trials;
      }
      return (replica->forward(shard.data) - shard.data).square().mean();
    });
    ddp.forward(data.to(job.device())).square().mean().backward();
    optimizer.step();
  }
  return {ddp.module(), trials};
}

}  // namespace detddp::test
