// detddp's random kernels beside LibTorch's, through the same calls, on one thread.

#include <detddp/random_scope.h>
#include <fmt/format.h>
#include <torch/torch.h>

#include <functional>
#include <iostream>

#include "parts/parts.h"
#include "timing.h"

void bench::random_kernels() {
  at::set_num_threads(1);
  const std::vector<std::pair<const char*, std::function<void(const torch::Tensor&)>>> calls = {
      {"uniform", [](const torch::Tensor& t) { t.uniform_(); }},
      {"normal", [](const torch::Tensor& t) { t.normal_(); }},
      {"dropout", [](const torch::Tensor& t) { torch::dropout(t, 0.1, /*train=*/true); }},
      {"bernoulli", [](const torch::Tensor& t) { t.bernoulli_(0.5); }},
      {"exponential", [](const torch::Tensor& t) { t.exponential_(); }},
      {"integers", [](const torch::Tensor& t) { t.random_(1000); }}};
  detddp::Generator generator({});
  for (const auto& call : calls) {
    for (const int count : {16, 1 << 18}) {
      const torch::Tensor tensor = torch::ones({count});
      const auto time = [&] {
        return mean_seconds(count < 100 ? 200 : 1, [&] { call.second(tensor); }) * 1e9 / count;
      };
      const auto [stock, ours] = side_by_side(101, time, [&] {
        const detddp::RandomScope scope(generator);
        return time();
      });
      std::cout << fmt::format(
          "{:12}{:7} floats: LibTorch {:6.2f} ns each, detddp {:6.2f}, {:.1f}x\n", call.first,
          count, stock, ours, stock / ours);
    }
  }
}
