// A training step of the example CNN with and without a trace, in alternating runs.

#include <detddp/detddp.h>
#include <torch/torch.h>

#include <format>
#include <iostream>

#include "cli/scratch_folder.h"
#include "parts/parts.h"
#include "timing.h"
#include "train_images/models.h"

namespace {

constexpr int kTraceRounds = 12;
constexpr int kTraceSteps = 15;

void time_steps(const std::optional<std::filesystem::path>& trace, std::vector<double>& seconds) {
  const detddp::Job job(detddp::JobOptions(1, 8).trace(trace));
  detddp::DetDDP ddp(job, [] { return examples::make_model("cnn", 28, 28, 10); });
  torch::optim::Adam optimizer(ddp.parameters());
  const auto batch =
      detddp::scatter(job, torch::rand({128, 1, 28, 28}), torch::randint(10, {128}, torch::kLong));
  for (int step = 0; step < kTraceSteps; ++step) {
    seconds.push_back(bench::seconds_of([&] {
      optimizer.zero_grad();
      ddp.forward_backward(batch, [](auto& replica, auto& shard) {
        return torch::nn::functional::cross_entropy(replica->forward(shard.data), shard.target);
      });
      ddp.step(optimizer);
    }));
  }
}

}  // namespace

void bench::tracing() {
  const detddp::cli::ScratchFolder folder;
  std::vector<double> plain;
  std::vector<double> traced;
  for (int round = 0; round < kTraceRounds; ++round) {
    time_steps(std::nullopt, plain);
    time_steps(folder.path(), traced);
  }
  std::cout << std::format("A step of the CNN: {:.2f} ms, traced {:.2f} ms, ratio {:.3f}\n",
                           1e3 * median(plain), 1e3 * median(traced),
                           median(traced) / median(plain));
}
