// How time and memory grow with steps, replicas, parameters, tensors and samples.

#include <detddp/detddp.h>
#include <fmt/format.h>
#include <torch/torch.h>
#include <unistd.h>

#include <fstream>
#include <iostream>

#include "parts/parts.h"
#include "parts/tensor_memory.h"
#include "timing.h"

namespace bench {
namespace {

struct Size {
  std::int64_t width = 100;
  std::int64_t layers = 10;
  std::int64_t replicas = 8;
  std::int64_t samples = 1000;
};

struct Noise : torch::data::Dataset<Noise> {
  explicit Noise(const Size& of) : shape(of) {}
  torch::data::Example<> get(std::size_t /*index*/) override {
    return {torch::randn({shape.width}), torch::randn({shape.width})};
  }
  std::optional<std::size_t> size() const override { return shape.samples; }
  Size shape;
};

// A stack of square layers, with 4 samples in each shard.
struct Training {
  Training(const Size& size, std::int64_t threads, std::int64_t workers)
      : job(detddp::JobOptions(1, size.replicas).threads(threads)),
        ddp(job,
            [&] {
              torch::nn::Sequential model;
              for (std::int64_t layer = 0; layer < size.layers; ++layer) {
                model->push_back(torch::nn::Linear(size.width, size.width));
              }
              return model;
            }),
        optimizer(ddp.parameters(), 1e-4),
        loader(Noise(size).map(torch::data::transforms::Stack<>()),
               detddp::DetSampler(job, size.samples, 4 * size.replicas),
               detddp::LoaderOptions().workers(workers)) {}

  void take_steps(std::int64_t count) {
    while (count > 0) {
      for (auto& batch : loader.epoch(epoch++)) {
        ddp.forward_backward(batch, [](auto& replica, auto& shard) {
          return torch::mse_loss(replica->forward(shard.data), shard.target);
        });
        ddp.step(optimizer);
        optimizer.zero_grad();
        if (--count == 0) {
          break;
        }
      }
    }
  }

  detddp::Job job;
  detddp::DetDDP<torch::nn::Sequential> ddp;
  torch::optim::Adam optimizer;
  detddp::DataLoader<torch::data::Example<>> loader;
  std::int64_t epoch = 0;
};

double resident_megabytes() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<double>(getpagesize()) / 1e6;
}

double step_seconds(const Size& size) {
  Training training(size, 2, 0);
  training.take_steps(2);
  return seconds_of([&] { training.take_steps(10); }) / 10;
}

double peak_bytes(const Size& size) {
  return TensorMemory::instance().peak_of([&] { Training(size, 2, 0).take_steps(3); });
}

}  // namespace

void memory() {
  {
    Training training({}, 2, 2);
    std::cout << "Resident MB after each 1,000 steps:";
    for (int thousand = 0; thousand < 5; ++thousand) {
      training.take_steps(1000);
      std::cout << fmt::format(" {:.1f}", resident_megabytes());
    }
  }
  std::cout << "\nGradient copies at a step's peak, by replicas on one thread:";
  for (const std::int64_t replicas : {1, 2, 8, 64, 512}) {
    const Size size{.width = 500, .layers = 8, .replicas = replicas, .samples = 4096};
    TensorMemory& tensors = TensorMemory::instance();
    Training training(size, 1, 0);
    training.take_steps(1);
    // Not the batch, which grows with the replicas.
    const double bytes = tensors.peak_of([&] { training.take_steps(1); }) -
                         (8.0 * 4 * 500 * static_cast<double>(replicas));
    std::cout << fmt::format("  {}: {:.1f}", replicas, bytes / (4.0 * 8 * 501 * 500));
  }
  std::cout << '\n';
}

void scaling() {
  const std::vector<std::pair<const char*, Size>> larger = {
      {"parameters", {.width = 317}},
      {"tensors", {.layers = 100}},
      {"replicas", {.replicas = 80, .samples = 10000}},
      {"samples", {.samples = 10000}}};
  for (const auto& entry : larger) {
    const auto [small, large] = side_by_side(
        9, [] { return step_seconds({}); }, [&] { return step_seconds(entry.second); });
    std::cout << fmt::format("Ten times the {:11} a step takes {:.1f}x the time\n", entry.first,
                             large / small);
  }
  for (const auto& [name, size] : larger) {
    std::cout << fmt::format("Ten times the {:11} tensors take {:.1f}x the memory\n", name,
                             peak_bytes(size) / peak_bytes({}));
  }
}

}  // namespace bench
