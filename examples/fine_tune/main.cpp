// Fine-tunes a TorchScript image classifier: its head for one epoch, and then all of it for one.

#include <detddp/detddp.h>
#include <fmt/format.h>
#include <torch/script.h>
#include <torch/torch.h>

#include <iostream>

#include "common/trainer_flags.h"
#include "train_images/dataset.h"

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 4) {
    std::cerr << "Usage: fine_tune MODEL.pt TUNED.pt [FOLDER OF IMAGES]\n";
    return argc == 2 && std::string_view(argv[1]) == "--help" ? 0 : 2;
  }
  const detddp::Job job(detddp::JobOptions(/*seed=*/42, /*replicas=*/8));
  const torch::jit::Module model = torch::jit::load(argv[1]);
  detddp::DetDDP ddp(job, model);
  ddp.train();

  const auto data =
      examples::load_image_data(argc == 4 ? std::optional<std::string>(argv[3]) : std::nullopt);
  auto loader = detddp::make_data_loader(
      examples::ImageDataset(data.train).map(torch::data::transforms::Stack<>()),
      detddp::DetSampler(job, data.train.labels.size(0), /*global_batch=*/128));
  torch::optim::AdamW optimizer(ddp.parameters(), 2e-3);

  for (int epoch = 0; epoch < 2; ++epoch) {
    for (const auto& parameter : model.named_parameters()) {
      parameter.value.set_requires_grad(epoch > 0 || parameter.name.starts_with("head."));
    }
    double loss = 0;
    for (auto& batch : loader.epoch(epoch)) {
      optimizer.zero_grad();
      const torch::Tensor mean = ddp.forward_backward(batch, [](auto& replica, auto& shard) {
        return torch::nn::functional::cross_entropy(replica->forward(shard.data), shard.target);
      });
      ddp.step(optimizer);
      loss += mean.item<double>() / static_cast<double>(loader.batches());
    }
    examples::say(job, fmt::format("epoch {}  loss {:.4f}", epoch + 1, loss));
    if (job.process() == 0) {
      model.save(argv[2]);
    }
  }
  examples::say(job, "digest " + detddp::digest(*ddp.module(), optimizer));
} catch (const c10::Error& error) {
  std::cerr << "error: " << error.what_without_backtrace() << '\n';
  return 2;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
