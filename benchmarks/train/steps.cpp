#include "train/steps.h"

namespace bench {
namespace {

constexpr std::size_t kBatches = 8;

torch::data::Example<> batch_on(const Workload& workload, c10::Device device) {
  const torch::data::Example<> batch = workload.make_batch();
  return {batch.data.to(device), batch.target.to(device)};
}

}  // namespace

Stepper plain_stepper(const Workload& workload, std::int64_t shards, c10::Device device) {
  if (!device.is_cpu()) {
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    at::globalContext().setDeterministicFillUninitializedMemory(false);
    at::globalContext().setDeterministicCuDNN(true);
    at::globalContext().setAllowTF32CuDNN(false);
  }
  auto model = workload.make_model();
  model->to(device);
  const std::shared_ptr optimizer = workload.make_optimizer(model->parameters());
  std::vector<torch::data::Example<>> batches(kBatches);
  std::ranges::generate(batches, [&] { return batch_on(workload, device); });
  auto step = [=, steps = std::size_t{0}]() mutable {
    const torch::data::Example<>& batch = batches[steps++ % kBatches];
    const auto data = batch.data.chunk(shards);
    const auto targets = batch.target.chunk(shards);
    optimizer->zero_grad();
    torch::Tensor loss;
    for (std::size_t shard = 0; shard < data.size(); ++shard) {
      loss = loss_of(model->forward(data[shard]), targets[shard]);
      loss = shards > 1 ? loss / shards : loss;
      loss.backward();
    }
    optimizer->step();
    return loss;
  };
  return {std::move(step), batches[0].data.size(0)};
}

Stepper detddp_stepper(const Workload& workload, const detddp::Job& job) {
  const auto ddp = std::make_shared<detddp::DetDDP<torch::nn::Sequential>>(
      job, [&] { return workload.make_model(); });
  const std::shared_ptr optimizer = workload.make_optimizer(ddp->parameters());
  std::vector<detddp::Batch<torch::data::Example<>>> batches(kBatches);
  std::ranges::generate(batches, [&] {
    const torch::data::Example<> whole = batch_on(workload, job.device());
    return detddp::scatter(job, whole.data, whole.target);
  });
  auto step = [=, steps = std::size_t{0}]() mutable {
    optimizer->zero_grad();
    torch::Tensor loss =
        ddp->forward_backward(batches[steps++ % kBatches], [](auto& replica, auto& shard) {
          return loss_of(replica->forward(shard.data), shard.target);
        });
    ddp->step(*optimizer);
    return loss;
  };
  return {std::move(step), batches[0].size()};
}

}  // namespace bench
