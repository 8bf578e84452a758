#include <detddp/detddp.h>
#include <torch/torch.h>

#include <cmath>
#include <format>
#include <iostream>

#include "common/progress.h"
#include "common/saver.h"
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

  say(job, std::format("data: {} training and {} test images from {}", data.train.labels.size(0),
                       data.test.labels.size(0), data.source));
  say(job, std::format("recipe: model {}, seed {}, replicas {}, batch {}", flags.model, job.seed(),
                       job.replicas(), flags.batch));
  say(job, std::format("layout: CPU, processes {}, threads {}", job.processes(), job.threads()));

  detddp::Checkpoint checkpoint(job);
  checkpoint.require("model", flags.model)
      .require("data", detddp::digest({data.train.images, data.train.labels}));
  checkpoint.add(ddp).add(optimizer).add(train_loader);
  const Saver saver(job, flags, std::move(checkpoint));

  const std::int64_t batches = train_loader.batches();
  const std::int64_t steps = flags.steps.value_or(flags.epochs * batches);
  auto step = static_cast<std::int64_t>(ddp.steps());
  if (step > steps) {
    throw std::runtime_error(std::format(
        "the checkpoint is at step {}, past the {} that were asked for; raise --steps or --epochs",
        step, steps));
  }
  // A run that was saved after an epoch's last batch has yet to evaluate that epoch.
  while (step < steps || train_loader.position().batch == batches) {
    const auto [epoch, first_batch] = train_loader.position();
    optimizer.param_groups().front().options().set_lr(learning_rate(epoch));
    Progress progress(epoch, std::min(batches - first_batch, steps - step), job.process() == 0);
    for (auto& batch : train_loader.epoch(epoch)) {
      optimizer.zero_grad();
      const torch::Tensor loss = ddp.forward_backward(batch, classify);
      optimizer.step();
      progress.add_step(batch.size(), loss.item<double>(), ddp.metrics().mean("correct"));
      saver.after_step(++step);
      if (step == steps && step % batches != 0) {
        break;
      }
    }
    if (first_batch < batches) {
      say(job, progress.finish());
    }
    if (step % batches == 0) {
      const detddp::Metrics metrics = ddp.evaluate(
          test_loader.epoch(0), [](auto& replica, auto& shard) { classify(replica, shard); });
      say(job, std::format("test accuracy {:.4f}", metrics.mean("correct")));
    }
  }
  saver.save();
  say(job, "digest " + detddp::digest(*ddp.module(), optimizer));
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
