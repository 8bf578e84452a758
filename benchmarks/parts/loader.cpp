// detddp's loader beside the stock one, on the example's augmentation, with nothing else running.

#include <detddp/detddp.h>
#include <fmt/format.h>
#include <torch/torch.h>

#include <iostream>

#include "parts/parts.h"
#include "timing.h"
#include "train_images/dataset.h"

void bench::loading() {
  constexpr std::int64_t kSamples = 12800;
  constexpr std::int64_t kBatch = 128;
  at::set_num_threads(1);
  const auto dataset =
      examples::ImageDataset({torch::randint(256, {kSamples, 28, 28}, torch::kByte),
                              torch::zeros({kSamples}, torch::kLong)})
          .map(examples::RandomShift())
          .map(torch::data::transforms::Stack<>());
  const auto seconds_to_drain = [](auto&& batches) {
    return seconds_of([&] {
      for ([[maybe_unused]] const auto& batch : batches) {
      }
    });
  };
  for (const auto& layout : {std::pair(2, 0), {2, 1}, {2, 2}, {2, 4}, {8, 0}, {8, 2}}) {
    const int replicas = layout.first;
    const int workers = layout.second;
    const auto [stock, ours] = side_by_side(
        11,
        [&] {
          return seconds_to_drain(*torch::data::make_data_loader(
              dataset, torch::data::DataLoaderOptions(kBatch).workers(workers)));
        },
        [&] {
          const detddp::Job job(detddp::JobOptions(1, replicas));
          auto loader = detddp::make_data_loader(dataset, detddp::DetSampler(job, kSamples, kBatch),
                                                 detddp::LoaderOptions().workers(workers));
          return seconds_to_drain(loader.epoch(0));
        });
    std::cout << fmt::format(
        "{} replicas, {} workers: stock loader {:.0f} samples/s, detddp {:.0f}, {:.2f}x\n",
        replicas, workers, kSamples / stock, kSamples / ours, stock / ours);
  }
}
