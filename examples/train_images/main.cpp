#include <detddp/detddp.h>
#include <torch/torch.h>

#include <cmath>
#include <format>
#include <iostream>

#include "common/progress.h"
#include "common/trainer_flags.h"
#include "train_images/dataset.h"
#include "train_images/image_data.h"
#include "train_images/models.h"

namespace examples {
namespace {

// Of the epoch alone, so that a short run is the start of a longer one.
double learning_rate(std::int64_t epoch) { return 2e-3 * std::pow(0.75, epoch); }

torch::Tensor classify(detddp::Replica<torch::nn::SequentialImpl>& replica,
                       const torch::data::Example<>& shard) {
  const torch::Tensor logits = replica->forward(shard.data);
  replica.record("correct", logits.argmax(1).eq(shard.target).sum());
  return torch::nn::functional::cross_entropy(logits, shard.target);
}

void train(const TrainerFlags& flags) {
  const detddp::Job job(flags.job_options());
  const auto say = [&](const std::string& line) {
    if (job.process() == 0) {
      std::cout << line << '\n' << std::flush;
    }
  };

  const ImageData data = load_image_data(flags.data);
  const auto loader_of = [&](auto dataset, const LabelledImages& split, bool shuffle) {
    return detddp::make_data_loader(dataset.map(torch::data::transforms::Stack<>()),
                                    detddp::DetSampler(job, split.labels.size(0), flags.batch,
                                                       detddp::SamplerOptions().shuffle(shuffle)),
                                    detddp::LoaderOptions().workers(flags.workers));
  };
  auto train_loader = loader_of(ImageDataset(data.train).map(RandomShift()), data.train, true);
  auto test_loader = loader_of(ImageDataset(data.test), data.test, false);

  detddp::DetDDP ddp(job, [&] {
    return make_model(flags.model, data.train.images.size(1), data.train.images.size(2),
                      data.classes);
  });
  torch::optim::Adam optimizer(ddp.parameters());

  say(std::format("data: {} training and {} test images from {}", data.train.labels.size(0),
                  data.test.labels.size(0), data.source));
  say(std::format("recipe: model {}, seed {}, replicas {}, batch {}", flags.model, job.seed(),
                  job.replicas(), flags.batch));
  say(std::format("layout: CPU, processes {}, threads {}", job.processes(), job.threads()));

  const std::int64_t batches = train_loader.batches();
  const std::int64_t steps = flags.steps.value_or(flags.epochs * batches);
  for (std::int64_t step = 0; step < steps;) {
    const std::int64_t epoch = step / batches;
    optimizer.param_groups().front().options().set_lr(learning_rate(epoch));
    Progress progress(epoch, std::min(batches - (step % batches), steps - step),
                      job.process() == 0);
    for (auto& batch : train_loader.epoch(epoch, step % batches)) {
      optimizer.zero_grad();
      const torch::Tensor loss = ddp.forward_backward(batch, classify);
      optimizer.step();
      progress.add_step(batch.size(), loss.item<double>(), ddp.metrics().mean("correct"));
      if (++step == steps) {
        break;
      }
    }
    say(progress.finish());
    if (step % batches == 0) {
      const detddp::Metrics metrics = ddp.evaluate(
          test_loader.epoch(0), [](auto& replica, auto& shard) { classify(replica, shard); });
      say(std::format("test accuracy {:.4f}", metrics.mean("correct")));
    }
  }
  say("digest " + detddp::digest(*ddp.module(), optimizer));
}

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_trainer(
      argc, argv,
      {.description = "Trains an image classifier, with the same bits on every layout.",
       .data = "A folder of MNIST-format files, or \"generated\"; by default Fashion-MNIST if it "
               "is installed",
       .models = {"cnn", "mlp"}},
      examples::train);
}
