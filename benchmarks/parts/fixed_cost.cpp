// A step of a tiny model with one replica, beside plain LibTorch, where little else takes time.

#include <detddp/detddp.h>
#include <fmt/format.h>
#include <torch/torch.h>

#include <iostream>

#include "parts/parts.h"
#include "timing.h"

namespace {

template <typename Optimizer>
void compare_tiny_steps(const char* name, bool fused) {
  namespace nn = torch::nn;
  const auto make = [] {
    return nn::Sequential(nn::Linear(16, 32), nn::ReLU(), nn::Linear(32, 4));
  };
  const detddp::Job job(detddp::JobOptions(1, 1));
  const torch::Tensor data = torch::randn({8, 16});
  const torch::Tensor target = torch::randint(4, {8}, torch::kLong);
  const auto batch = detddp::scatter(job, data, target);

  auto model = make();
  Optimizer plain_optimizer(model->parameters(), 1e-4);
  const auto plain_step = [&] {
    plain_optimizer.zero_grad();
    nn::functional::cross_entropy(model->forward(data), target).backward();
    plain_optimizer.step();
  };
  detddp::DetDDP ddp(job, make);
  Optimizer optimizer(ddp.parameters(), 1e-4);
  const auto step = [&] {
    optimizer.zero_grad();
    ddp.forward_backward(batch, [](auto& replica, auto& shard) {
      return nn::functional::cross_entropy(replica->forward(shard.data), shard.target);
    });
    if (fused) {
      ddp.step(optimizer);
    } else {
      optimizer.step();
    }
  };
  const auto [plain, ours] = bench::side_by_side(
      51, [&] { return bench::mean_seconds(200, plain_step); },
      [&] { return bench::mean_seconds(200, step); });
  std::cout << fmt::format(
      "{:4} by {:16} plain LibTorch {:.1f} us, detddp {:.1f} us, ratio {:.2f}\n", name,
      fused ? "ddp.step:" : "optimizer.step:", 1e6 * plain, 1e6 * ours, ours / plain);
}

}  // namespace

void bench::fixed_cost() {
  for (const bool fused : {true, false}) {
    compare_tiny_steps<torch::optim::SGD>("SGD", fused);
    compare_tiny_steps<torch::optim::Adam>("Adam", fused);
  }
}
