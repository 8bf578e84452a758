// A training step of the example CNN with and without one of the job's options, in alternating
// runs.

#include <detddp/detddp.h>
#include <fmt/format.h>
#include <torch/torch.h>

#include <iostream>

#include "cli/scratch_folder.h"
#include "parts/parts.h"
#include "timing.h"
#include "train_images/models.h"

namespace {

constexpr int kAlternations = 12;
constexpr int kStepsInRun = 15;

void time_steps(const detddp::JobOptions& options, std::vector<double>& seconds) {
  const detddp::Job job(options);
  detddp::DetDDP ddp(job, [] { return examples::make_model("cnn", 28, 28, 10); });
  torch::optim::Adam optimizer(ddp.parameters());
  const auto batch =
      detddp::scatter(job, torch::rand({128, 1, 28, 28}), torch::randint(10, {128}, torch::kLong));
  for (int step = 0; step < kStepsInRun; ++step) {
    seconds.push_back(bench::seconds_of([&] {
      optimizer.zero_grad();
      ddp.forward_backward(batch, [](auto& replica, auto& shard) {
        return torch::nn::functional::cross_entropy(replica->forward(shard.data), shard.target);
      });
      ddp.step(optimizer);
    }));
  }
}

// The median seconds of a step under each.
std::pair<double, double> compare_options(const detddp::JobOptions& first,
                                          const detddp::JobOptions& second) {
  std::vector<double> firsts;
  std::vector<double> seconds;
  for (int round = 0; round < kAlternations; ++round) {
    time_steps(first, firsts);
    time_steps(second, seconds);
  }
  return {bench::median(firsts), bench::median(seconds)};
}

}  // namespace

void bench::tracing() {
  const detddp::cli::ScratchFolder folder;
  const detddp::JobOptions options(1, 8);
  const auto [plain, traced] =
      compare_options(options, detddp::JobOptions(options).trace(folder.path()));
  std::cout << fmt::format("A step of the CNN: {:.2f} ms, traced {:.2f} ms, ratio {:.3f}\n",
                           1e3 * plain, 1e3 * traced, traced / plain);
}

void bench::caching() {
  const detddp::JobOptions options(1, 2);
  const auto [without, with] = compare_options(detddp::JobOptions(options).cache_bytes(0), options);
  std::cout << fmt::format(
      "A step of the CNN: {:.2f} ms without the cache, {:.2f} ms with it, {:.2f}x\n", 1e3 * without,
      1e3 * with, without / with);
}
