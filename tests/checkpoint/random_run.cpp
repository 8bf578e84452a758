// A run whose optimizer, scheduler, sampler and loop follow from a seed: `random_run FOLDER
// SEED...`. It trains each to its end from its latest checkpoint, and prints the digests. With
// FORGET set, the checkpoints lack the scheduler. With KEEP_OWN set, it also tidies the folder as
// if by hand.

#include <fstream>
#include <iostream>
#include <random>

#include "support/error.h"
#include "support/models.h"
#include "support/optimizers.h"
#include "support/variables.h"

namespace detddp::test {
namespace {

constexpr std::int64_t kSize = 61;
constexpr std::uint64_t kSteps = 14;

struct Samples : torch::data::Dataset<Samples> {
  Example get(std::size_t index) override {
    const auto number = static_cast<std::int64_t>(index);
    return {torch::randn({kFeatures}) + number, torch::tensor(number % kClasses)};
  }
  std::optional<std::size_t> size() const override { return kSize; }
};

SamplerOptions sampler_options(std::size_t kind) {
  const at::Tensor numbers = (torch::arange(kSize) * 7 % 11) + 1;
  return std::array{SamplerOptions().name("named"),
                    SamplerOptions().blocks(torch::tensor({20, 1, 30, 10})).buffer_blocks(2),
                    SamplerOptions().block_size(8).buffer_blocks(0).tail(Tail::Pad),
                    SamplerOptions().lengths(numbers).pool_batches(2).tail(Tail::Drop),
                    SamplerOptions().lengths(numbers).max_tokens(70),
                    SamplerOptions().weights(numbers),
                    SamplerOptions().weights(numbers).replacement(false).samples(40)}
      .at(kind);
}

template <typename Optimizer, auto... kArguments>
std::unique_ptr<optim::Optimizer> make(const std::vector<at::Tensor>& parameters) {
  return std::make_unique<Optimizer>(parameters, kArguments...);
}

// The first five can take another group.
constexpr std::array kOptimizers = {
    make<optim::AdamW>, make<optim::RMSprop>, make<SavingLion>,   make<StatefulAverage>,
    make<optim::Adam>,  make<optim::Adagrad>, make<SignMomentum>, make<Lookahead>};

std::string train(const std::filesystem::path& path, std::uint64_t seed) {
  std::mt19937 random(seed);
  const Job job(JobOptions(seed, 3 + static_cast<std::int64_t>(random() % 4)));
  DetDDP ddp(job, [] {
    return nn::Sequential(nn::Linear(kFeatures, 7), nn::Dropout(0.2), nn::Tanh(),
                          nn::Linear(7, kClasses));
  });
  auto loader = make_data_loader(Samples().map(torch::data::transforms::Stack<>()),
                                 DetSampler(job, kSize, 12, sampler_options(seed % 7)));
  const std::size_t kind = seed % kOptimizers.size();
  const std::size_t schedule = seed % 3;
  // LibTorch's plateau scheduler takes no further group.
  const std::uint64_t unfreezes_at = kind < 5 && schedule != 2 ? random() % kSteps : 0;
  std::vector<at::Tensor> parameters = ddp.parameters();
  const at::Tensor late = parameters.front();
  if (unfreezes_at > 0) {
    late.set_requires_grad(false);
    parameters.erase(parameters.begin());
  }
  const auto optimizer = kOptimizers.at(kind)(parameters);
  std::unique_ptr<optim::LRScheduler> scheduler =
      std::make_unique<optim::StepLR>(*optimizer, 3, 0.7);
  if (schedule == 1) {
    scheduler = std::make_unique<WarmupCosineLR>(*optimizer, 3, kSteps);
  }
  optim::ReduceLROnPlateauScheduler plateau(*optimizer, optim::ReduceLROnPlateauScheduler::min, 0.5,
                                            1, 1e-4, optim::ReduceLROnPlateauScheduler::rel, 1);
  GradScaler scaler(job, GradScalerOptions().growth_interval(2));
  const bool sets_to_none = random() % 2 == 0;
  const std::uint64_t calls_per_step = 1 + (random() % 2);
  const std::uint64_t calls_per_save = 1 + (random() % 3);

  Checkpoint checkpoint(job);
  checkpoint.add(ddp).add(*optimizer).add(loader).add(scaler).add(plateau, "plateau");
  if (!detail::variable("FORGET")) {
    checkpoint.add(*scheduler);
  }
  CheckpointFolder folder(checkpoint, path / std::to_string(seed),
                          CheckpointFolderOptions().keep_last(1));
  folder.resume();
  while (ddp.steps() < kSteps) {
    for (auto& batch : loader.epoch(loader.position().epoch)) {
      if (ddp.steps() % calls_per_step == 0) {
        optimizer->zero_grad(sets_to_none);
      }
      const at::Tensor loss = ddp.forward_backward(batch, [&](auto& replica, auto& shard) {
        const at::Tensor narrow = replica->forward(shard.data).to(at::kHalf);
        return scaler.scale(nn::functional::cross_entropy(narrow.to(at::kFloat), shard.target));
      });
      if (ddp.steps() % calls_per_step == 0) {
        if (scaler.unscale(*optimizer)) {
          ddp.step(*optimizer);
        }
        scaler.update();
        schedule == 2 ? plateau.step(loss.item<float>()) : scheduler->step();
      }
      if (ddp.steps() == unfreezes_at) {
        optimizer->add_param_group(std::vector<at::Tensor>{late.set_requires_grad(true)});
      }
      if (ddp.steps() % calls_per_save == 0) {
        folder.save(static_cast<std::int64_t>(ddp.steps()), loss.item<double>());
      }
      if (ddp.steps() == kSteps) {
        break;
      }
    }
  }
  return job.process() == 0 ? digest(*ddp.module()) + "\n" : "";
}

void tidy(const std::filesystem::path& path) {
  std::error_code ignored;
  std::ofstream(path / "log") << "replaced";
  std::filesystem::rename(path / "log", path / "moved", ignored);
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    std::filesystem::remove_all(entry.path(), ignored);
  }
}

}  // namespace
}  // namespace detddp::test

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv, argv + argc);
  if (detddp::detail::variable("KEEP_OWN")) {
    detddp::test::tidy(arguments.at(1));
  }
  for (const std::string& seed : std::span(arguments).subspan(2)) {
    std::cout << detddp::test::train(arguments.at(1), std::stoull(seed)) << std::flush;
  }
} catch (...) {
  std::cerr << detddp::detail::describe(std::current_exception()) + "\n";
  return 1;
}
