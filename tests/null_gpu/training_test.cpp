// The whole CUDA path, on one GPU, on four in one process, and in four processes. No value means
// anything here: the tests look at what ran, and the fixture at what the null GPU caught.

#include <c10/core/StreamGuard.h>

#include "device/streams.h"
#include "null_gpu/null_test.h"
#include "runtime/runtime.h"
#include "support/stateful.h"

namespace detddp::test {
namespace {

using NullTraining = NullTest;

struct NumberedData : torch::data::Dataset<NumberedData> {
  Example get(std::size_t index) override {
    return {torch::randn({kFeatures}), torch::tensor(static_cast<std::int64_t>(index))};
  }
  std::optional<std::size_t> size() const override { return 45; }
};

void expect_gradients(const DetDDPBase& ddp, const Job& job) {
  for (const at::Tensor& parameter : ddp.parameters()) {
    ASSERT_TRUE(parameter.grad().defined());
    EXPECT_EQ(parameter.grad().device(), job.device());
  }
}

void train_and_resume(std::int64_t gpus, BatchNormPolicy policy, const std::string& file) {
  for (std::int64_t epoch = 0; epoch < 2; ++epoch) {
    const Job job(on_null_gpus(7, gpus).batchnorm(policy).bucket_bytes(2048));
    EXPECT_EQ(std::ssize(job.devices()) * job.processes(), gpus);
    DetDDP ddp(job, noisy_net);
    auto loader = make_data_loader(NumberedData().map(torch::data::transforms::Stack<>()),
                                   DetSampler(job, 45, 21, SamplerOptions().shuffle(false)),
                                   LoaderOptions().workers(2 * epoch));
    torch::optim::AdamW optimizer(ddp.parameters());
    Checkpoint checkpoint(job);
    checkpoint.add(ddp).add(optimizer).add(loader);
    if (epoch > 0) {
      checkpoint.load(file);
      EXPECT_EQ(optimizer.state().size(), ddp.parameters().size());
    }
    for (auto& batch : loader.epoch(epoch)) {
      optimizer.zero_grad();
      const null_gpu::Counts counts = counts_of([&] { ddp.forward_backward(batch, kClassify); });
      EXPECT_EQ(counts.groups > 0, job.processes() > 1);
      expect_gradients(ddp, job);
      EXPECT_GT(counts_of([&] { ddp.step(optimizer); }).launches, 0);
    }
    EXPECT_EQ(ddp.steps(), 3 * (epoch + 1));

    // Copies are real, so each sample can be followed to its replica's GPU.
    const Metrics metrics = ddp.evaluate(loader.epoch(0), [](auto& replica, const Example& shard) {
      EXPECT_EQ(replica->forward(shard.data).device(), replica.device());
      replica.record("numbers", shard.target.cpu().sum());
    });
    EXPECT_EQ(metrics.sum("numbers").item<std::int64_t>(), 44 * 45 / 2);
    checkpoint.save(file);
  }
}

void train_in_the_drop_in_form(std::int64_t gpus) {
  const Job job(on_null_gpus(8, gpus));
  const c10::StreamGuard own(detail::side_stream(job.device()));
  DetDDP ddp(job, noisy_net);
  torch::optim::SGD sgd(ddp.parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  torch::optim::Adam adam(ddp.parameters());
  torch::optim::RMSprop rmsprop(ddp.parameters());
  for (auto* optimizer : std::array<torch::optim::Optimizer*, 3>{&sgd, &adam, &rmsprop}) {
    const auto [data, target] = random_examples(16);
    const at::Tensor inputs = data.to(job.device()).requires_grad_();
    optimizer->zero_grad();
    nn::functional::cross_entropy(ddp.forward(inputs), target.to(job.device())).backward();
    expect_gradients(ddp, job);
    EXPECT_EQ(inputs.grad().sizes(), inputs.sizes());
    optimizer->step();
  }
  EXPECT_EQ(ddp.steps(), 3);
}

void gather_accumulate_and_fail(std::int64_t gpus) {
  const Job job(on_null_gpus(5, gpus));
  DetDDP ddp(job, plain_net, DetDDPOptions().gathers(true));
  DetDDP second(job, plain_net, DetDDPOptions().gathers(true));
  const auto [data, target] = random_examples(12);
  const auto batch = scatter(job, data, target);
  const auto contrast = [&](auto& replica, const Example& shard) {
    const at::Tensor keys = replica.gather(replica->forward(shard.data));
    EXPECT_EQ(keys.size(0), 12);
    return replica.local(second)->forward(shard.data).mm(keys.t()).logsumexp(1).mean();
  };
  const auto fail_in_rank_3 = [&](auto& replica, const Example& shard) {
    TORCH_CHECK(replica.rank() != 3, "planted");
    return kClassify(replica, shard);
  };
  EXPECT_TRUE(
      refused([&] { ddp.forward_backward(batch, fail_in_rank_3); }, {"replica 3", "planted"}));
  ddp.accumulate([&] {
    ddp.forward_backward(batch, contrast);
    ddp.forward_backward(batch, contrast);
  });
  expect_gradients(ddp, job);
  expect_gradients(second, job);
}

// The caller's tensors are summed where they lie, and are the caller's again at once.
void average_and_overwrite(std::int64_t gpus) {
  const Job job(on_null_gpus(gpus, gpus));
  std::vector<at::Tensor> values;
  for (const c10::Device& device : job.devices()) {
    values.push_back(torch::ones({3000}, device));
  }
  EXPECT_EQ(mean(job, values).device(), job.device());
  std::ranges::for_each(values, &at::Tensor::zero_);
}

void run_everything(std::int64_t gpus) {
  // Only process 0 opens the file.
  const ScratchFolder folder;
  for (const auto policy :
       {BatchNormPolicy::Average, BatchNormPolicy::Broadcast, BatchNormPolicy::Sync}) {
    train_and_resume(gpus, policy, folder.path() / "run");
  }
  train_in_the_drop_in_form(gpus);
  gather_accumulate_and_fail(gpus);
  average_and_overwrite(gpus);
  EXPECT_TRUE(train_stateful(Job(on_null_gpus(5, gpus))).module->usage.is_cuda());
}

TEST_F(NullTraining, OnOneGpu) { run_everything(1); }

// Its verdict means nothing here, but one GPU can go on after any.
TEST_F(NullTraining, WithTheCheckOfCopies) {
  if (in_processes(1, {{"DETDDP_CHECK_COPIES", "1"}})) {
    EXPECT_GE(train_stateful(Job(on_null_gpus(5, 1))).trials, 2);
  }
}

TEST_F(NullTraining, OnFourGpusInOneProcess) { run_everything(4); }

TEST_F(NullTraining, OtherGpusGetTheWeightsOnlyAfterAChange) {
  const Job job(on_null_gpus(4, 4));
  DetDDP ddp(job, plain_net);
  torch::optim::SGD optimizer(ddp.parameters(), 0.1);
  const auto [data, target] = random_examples(12);
  const auto batch = scatter(job, data.to(job.device()), target.to(job.device()));
  const auto copies = [&] {
    return counts_of([&] { ddp.forward_backward(batch, kClassify); }).copies;
  };
  copies();
  const std::int64_t unchanged = copies();
  for (const auto& change :
       std::vector<std::function<void()>>{[&] { ddp.step(optimizer); }, [&] { optimizer.step(); },
                                          [&] { ddp.parameters().back().data().mul_(2); }}) {
    change();
    EXPECT_EQ(copies(), unchanged + 3);
    EXPECT_EQ(copies(), unchanged);
  }
}

TEST_F(NullTraining, SyncAndGathersNeedNoWaitAndNoGlooRound) {
  if (!in_processes(4)) {
    return;
  }
  for (const bool lockstep : {false, true}) {
    const Job job(on_null_gpus(4, 4).batchnorm(BatchNormPolicy::Sync).lockstep(lockstep));
    const auto& gloo = detail::Runtime::of(job)->process_group().transport();
    DetDDP ddp(job, noisy_net, DetDDPOptions().gathers(true));
    const auto [data, target] = random_examples(12);
    const auto batch = scatter(job, data.to(job.device()), target.to(job.device()));
    at::Tensor loss;
    const auto step = [&] {
      loss = ddp.forward_backward(batch, [](auto& replica, const Example& shard) {
        const at::Tensor features = replica->forward(shard.data);
        return features.mm(replica.gather(features).t()).logsumexp(1).mean();
      });
    };
    step();
    step();
    const std::int64_t rounds = gloo.rounds();
    const null_gpu::Counts counts = counts_of(step);
    EXPECT_EQ(counts.waits > 0, lockstep);
    EXPECT_EQ(gloo.rounds() > rounds, lockstep);
    // Two are the gradients'. In lockstep the other values go over Gloo.
    EXPECT_EQ(counts.groups > 2, !lockstep);
    EXPECT_EQ(counts_of([&] { loss.item<double>(); }).waits > 0, !lockstep);
    barrier(job);
  }
}

TEST_F(NullTraining, InFourProcesses) {
  if (in_processes(4)) {
    run_everything(4);
  }
}

TEST_F(NullTraining, InTwoProcessesWithTwoGpusEach) {
  if (in_processes(2)) {
    run_everything(4);
  }
}

}  // namespace
}  // namespace detddp::test
