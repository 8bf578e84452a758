#pragma once

// Plain LibTorch as the reference for modules that a replica could get wrong.

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {

/// A job's notices.
struct Notices {
  JobOptions of(JobOptions options) {
    return options.on_notice([this](const std::string& notice) { text += notice + "\n"; });
  }

  std::string text;
};

/// The mean squared error of a module that maps rows of `kFeatures` numbers to such rows.
inline constexpr auto kReconstruct = [](auto& replica, const Example& shard) {
  return torch::mse_loss(replica->forward(shard.data), shard.data);
};

/// Takes SGD steps with `ddp`, and the same on the whole batch with `plain`, and compares their
/// losses and gradients.
template <typename Model, typename Plain>
testing::AssertionResult trains_like(const Job& job, DetDDP<Model>& ddp, const Plain& plain,
                                     int steps = 3) {
  torch::optim::SGD optimizer(ddp.parameters(), 0.1);
  torch::optim::SGD plain_optimizer(plain->parameters(), 0.1);
  for (int step = 0; step < steps; ++step) {
    const Example batch = random_examples(12);
    optimizer.zero_grad();
    plain_optimizer.zero_grad();
    const at::Tensor loss =
        ddp.forward_backward(scatter(job, batch.data, batch.target), kReconstruct);
    Plain reference = plain;
    const at::Tensor expected = kReconstruct(reference, batch);
    expected.backward();
    // Without module(), which would count as a change.
    std::vector<at::Tensor> found = ddp.parameters();
    if (auto same = close_to(loss, expected.to(at::kDouble), 1e-5); !same) {
      return same << " in the loss of step " << step;
    }
    for (std::size_t index = 0; index < found.size(); ++index) {
      const at::Tensor wanted = plain->parameters()[index].grad();
      if (auto same = wanted.defined() ? close_to(found[index].grad(), wanted, 1e-4)
                                       : same_bits(found[index].grad(), wanted);
          !same) {
        return same << " in gradient " << index << " of step " << step;
      }
    }
    optimizer.step();
    plain_optimizer.step();
  }
  return testing::AssertionSuccess();
}

/// What a factory builds from the present random stream, which does not move on.
template <typename Make>
auto twin_from(const Make& make) {
  const RandomScope scope{Generator(current_generator())};
  return make();
}

}  // namespace detddp::test
