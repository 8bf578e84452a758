// Fine-tunes an ImageNet ResNet-18 from its published weights, as a long run would: with a
// schedule, and a folder of checkpoints that it resumes from.

#include <detddp/detddp.h>
#include <fmt/format.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "common/trainer_flags.h"
#include "pretrained/resnet.h"
#include "train_images/dataset.h"

namespace examples {
namespace {

struct Flags {
  std::string weights;
  std::optional<std::string> reference;
  std::optional<std::string> data;
  std::optional<std::string> checkpoints;
  std::int64_t steps = 60;
};

// The file has the `images` that the original model was given, and its `logits`.
double largest_error(const std::string& weights, const std::string& file) {
  torch::nn::Module reference;
  const torch::Tensor images = reference.register_buffer("images", torch::empty({0}));
  const torch::Tensor logits = reference.register_buffer("logits", torch::empty({0}));
  detddp::load_weights(reference, file);

  // So that the comparison leaves the training's random numbers alone.
  const detddp::RandomScope scope(detddp::StreamKey{});
  ResNet18 model(/*classes=*/1000);
  detddp::load_weights(model, weights);
  model.eval();
  return (model.forward(images) - logits).abs().max().item<double>();
}

// Twice the size, in three channels, and about as bright as ImageNet's.
torch::Tensor as_photos(const torch::Tensor& images) {
  return ((images - 0.45) / 0.225)
      .repeat_interleave(2, 2)
      .repeat_interleave(2, 3)
      .repeat({1, 3, 1, 1});
}

void fine_tune(const Flags& flags) {
  const detddp::Job job(detddp::JobOptions(/*seed=*/42, /*replicas=*/4));
  if (flags.reference) {
    say(job, fmt::format("logits differ from the original's by at most {:.1e}",
                         largest_error(flags.weights, *flags.reference)));
  }
  const ImageData data = load_image_data(flags.data);
  detddp::DetDDP ddp(job, [&] { return ResNet18(data.classes); });
  detddp::load_weights(ddp, flags.weights, detddp::LoadOptions().skip({"fc"}));

  const auto loader_of = [&](const LabelledImages& split, const detddp::SamplerOptions& options) {
    return detddp::make_data_loader(
        ImageDataset(split).map(torch::data::transforms::Stack<>()),
        detddp::DetSampler(job, split.labels.size(0), /*global_batch=*/64, options));
  };
  const std::int64_t tested = std::min<std::int64_t>(data.test.labels.size(0), 1000);
  auto loader = loader_of(data.train, detddp::SamplerOptions().tail(detddp::Tail::Drop));
  auto test_loader = loader_of(data.test, detddp::SamplerOptions().shuffle(false).samples(tested));
  torch::optim::AdamW optimizer(ddp.parameters(), 2e-3);
  detddp::WarmupCosineLR scheduler(optimizer, /*warmup=*/flags.steps / 10, /*total=*/flags.steps);

  detddp::Checkpoint checkpoint(job);
  checkpoint.require("steps", std::to_string(flags.steps))
      .add(ddp)
      .add(optimizer)
      .add(scheduler)
      .add(loader);
  std::optional<detddp::CheckpointFolder> folder;
  if (flags.checkpoints) {
    folder.emplace(checkpoint, *flags.checkpoints,
                   detddp::CheckpointFolderOptions().keep_last(1).greater_is_better(true));
    folder->resume();
  }

  auto step = static_cast<std::int64_t>(ddp.steps());
  while (step < flags.steps) {
    for (auto& batch : loader.epoch(loader.position().epoch)) {
      optimizer.zero_grad();
      ddp.forward_backward(batch, [](auto& replica, auto& shard) {
        return torch::nn::functional::cross_entropy(replica->forward(as_photos(shard.data)),
                                                    shard.target);
      });
      ddp.step(optimizer);
      scheduler.step();
      ++step;
      if (step % 20 != 0 && step != flags.steps) {
        continue;
      }
      const detddp::Metrics guesses =
          ddp.evaluate(test_loader.epoch(0), [](auto& replica, auto& shard) {
            return replica->forward(as_photos(shard.data)).argmax(1);
          });
      const auto accuracy = guesses.outputs[0]
                                .eq(data.test.labels.slice(0, 0, tested))
                                .mean(torch::kDouble)
                                .item<double>();
      say(job, fmt::format("step {}  accuracy {:.3f}", step, accuracy));
      if (folder) {
        folder->save(step, accuracy);
      }
      if (step == flags.steps) {
        break;
      }
    }
  }
  say(job, "digest " + detddp::digest(*ddp.module(), optimizer));
}

}  // namespace
}  // namespace examples

int main(int argc, char** argv) try {
  examples::Flags flags;
  CLI::App app("Fine-tunes a pretrained ResNet-18, with the same bits on every layout.");
  app.add_option("weights", flags.weights,
                 "The model.safetensors of timm/resnet18.a1_in1k, or its folder")
      ->required();
  app.add_option("--reference", flags.reference,
                 "A safetensors file of images and the original's logits");
  app.add_option("--data", flags.data, "A folder of MNIST-format files, or \"generated\"");
  app.add_option("--checkpoints", flags.checkpoints, "A folder to save to and resume from");
  app.add_option("--steps", flags.steps, "The length of the run")->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  examples::fine_tune(flags);
} catch (const c10::Error& error) {
  std::cerr << "error: " << error.what_without_backtrace() << '\n';
  return 2;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
