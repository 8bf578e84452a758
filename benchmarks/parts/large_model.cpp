// The peak resident memory of training 100 million parameters with Adam on one thread.

#include <detddp/detddp.h>
#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <torch/torch.h>
#include <unistd.h>

#include <iostream>

#include "parts/parts.h"
#include "support/error.h"

namespace {

constexpr std::int64_t kLargeWidth = 2000;
constexpr int kLargeSteps = 3;

torch::nn::Sequential make_large_model() {
  torch::nn::Sequential model;
  for (int layer = 0; layer < 25; ++layer) {
    model->push_back(torch::nn::Linear(kLargeWidth, kLargeWidth));
  }
  return model;
}

void train_large_plainly() {
  at::set_num_threads(1);
  auto model = make_large_model();
  torch::optim::Adam optimizer(model->parameters(), 1e-4);
  const torch::Tensor data = torch::randn({16, kLargeWidth});
  for (int step = 0; step < kLargeSteps; ++step) {
    optimizer.zero_grad();
    torch::mse_loss(model->forward(data), data).backward();
    optimizer.step();
  }
}

void train_large(std::int64_t replicas) {
  const detddp::Job job(detddp::JobOptions(1, replicas).threads(1));
  detddp::DetDDP ddp(job, make_large_model);
  torch::optim::Adam optimizer(ddp.parameters(), 1e-4);
  const torch::Tensor data = torch::randn({16, kLargeWidth});
  for (int step = 0; step < kLargeSteps; ++step) {
    optimizer.zero_grad();
    ddp.forward_backward(detddp::scatter(job, data, data), [](auto& replica, auto& shard) {
      return torch::mse_loss(replica->forward(shard.data), shard.target);
    });
    ddp.step(optimizer);
  }
}

// In a process of its own, since a peak never falls.
template <typename Work>
double peak_gigabytes(const Work& work) {
  const pid_t child = fork();
  if (child == 0) {
    work();
    _exit(0);
  }
  int status = 0;
  rusage usage{};
  if (wait4(child, &status, 0, &usage) != child || status != 0) {
    detddp::detail::fail("the training process failed; it needs 4 GB of memory");
  }
  return static_cast<double>(usage.ru_maxrss) * 1024 / 1e9;
}

}  // namespace

void bench::large_model() {
  const double plain = peak_gigabytes(train_large_plainly);
  std::cout << fmt::format("Plain LibTorch: {:.2f} GB\n", plain);
  for (const std::int64_t replicas : {1, 2, 4, 8, 16}) {
    const double ours = peak_gigabytes([&] { train_large(replicas); });
    std::cout << fmt::format("{:2} replicas: {:.2f} GB, {:.2f}x\n", replicas, ours, ours / plain);
  }
}
