// Training throughput on data in memory, under detddp or in plain LibTorch.

#include <detddp/detddp.h>
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "timing.h"
#include "train/workloads.h"

namespace bench {
namespace {

constexpr int kBatches = 8;
constexpr int kWarmUpSteps = 5;

struct Settings {
  Workload workload{"mlp"};
  double seconds = 5;
  bool portable = false;
  bool plain = false;
  c10::DeviceType device = c10::kCPU;
  std::optional<std::int64_t> replicas;
  std::optional<std::int64_t> threads;
};

torch::data::Example<> moved(const torch::data::Example<>& batch, c10::Device device) {
  return {batch.data.to(device), batch.target.to(device)};
}

// `agreed` turns one process's view of the clock into that of all.
template <typename Step, typename Agree>
double steps_per_second(double seconds, const Step& step, const Agree& agreed) {
  int steps = 0;
  const auto take = [&](int count) {
    return mean_seconds(count, [&] { step(steps++ % kBatches); });
  };
  take(kWarmUpSteps);
  return 1 / take(std::max(1, static_cast<int>(seconds / agreed(take(kWarmUpSteps)))));
}

// With several shards, this is ordinary gradient accumulation.
void measure_plain(const Settings& settings) {
  const std::int64_t shards = settings.replicas.value_or(1);
  at::set_num_threads(static_cast<int>(settings.threads.value_or(2)));
  auto model = settings.workload.make_model();
  model->to(settings.device);
  const auto optimizer = settings.workload.make_optimizer(model->parameters());
  std::vector<torch::data::Example<>> batches(kBatches);
  std::ranges::generate(batches,
                        [&] { return moved(settings.workload.make_batch(), settings.device); });
  const auto step = [&](int index) {
    const auto data = batches[index].data.chunk(shards);
    const auto targets = batches[index].target.chunk(shards);
    optimizer->zero_grad();
    torch::Tensor loss;
    for (std::size_t shard = 0; shard < data.size(); ++shard) {
      loss = loss_of(model->forward(data[shard]), targets[shard]) / shards;
      loss.backward();
    }
    // As forward_backward does. Without it the clock would not wait for a GPU.
    loss.item();
    optimizer->step();
  };
  const double rate = steps_per_second(settings.seconds, step, std::identity());
  std::cout << fmt::format("{:.1f} samples/s\n",
                           rate * static_cast<double>(batches[0].data.size(0)));
}

void measure_detddp(const Settings& settings) {
  const detddp::Job job(
      detddp::JobOptions(1, settings.replicas.value_or(2))
          .device(settings.device)
          .threads(settings.threads)
          .level(settings.portable ? detddp::Level::Portable : detddp::Level::Standard));
  detddp::DetDDP ddp(job, [&] { return settings.workload.make_model(); });
  const auto optimizer = settings.workload.make_optimizer(ddp.parameters());
  std::vector<detddp::Batch<torch::data::Example<>>> batches(kBatches);
  std::ranges::generate(batches, [&] {
    const torch::data::Example<> whole = moved(settings.workload.make_batch(), settings.device);
    return detddp::scatter(job, whole.data, whole.target);
  });
  const auto step = [&](int index) {
    optimizer->zero_grad();
    ddp.forward_backward(batches[index], [](auto& replica, auto& shard) {
      return loss_of(replica->forward(shard.data), shard.target);
    });
    ddp.step(*optimizer);
  };
  const double rate = steps_per_second(settings.seconds, step, [&](double seconds) {
    return detddp::broadcast(job, torch::tensor(seconds)).item<double>();
  });
  if (job.process() == 0) {
    std::cout << fmt::format("{:.1f} samples/s\n", rate * static_cast<double>(batches[0].size()));
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  bench::Settings settings;
  CLI::App app("Measures training throughput.");
  app.add_option("--workload", settings.workload.name)
      ->check(CLI::IsMember({"mlp", "cnn", "gpt"}))
      ->capture_default_str();
  app.add_option("--seconds", settings.seconds, "Roughly how long to measure")
      ->check(CLI::Range(0.01, 3600.0) & !CLI::IsMember({"nan"}, CLI::ignore_case))
      ->capture_default_str();
  app.add_option("--replicas", settings.replicas,
                 "Shards in each batch; by default 2, or 1 with --plain")
      ->check(CLI::Range(1, 1024));
  app.add_option("--threads", settings.threads, "Replica threads, or with --plain intra-op threads")
      ->check(CLI::Range(1, 1024));
  app.add_flag("--portable", settings.portable, "At level Portable")
      ->excludes(app.add_flag("--plain", settings.plain, "In plain LibTorch, without detddp"));
  app.add_flag_callback("--gpu", [&] { settings.device = c10::kCUDA; }, "On the GPUs");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  (settings.plain ? bench::measure_plain : bench::measure_detddp)(settings);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
