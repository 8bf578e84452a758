// Steady steps, on simulated GPUs in several processes, beside the same steps in lockstep.

#include <future>
#include <thread>

#include "device/gpu_test.h"
#include "runtime/runtime.h"
#include "support/programs.h"
#include "support/stateful.h"

namespace detddp::test {
namespace {

using detail::concat;
using namespace std::chrono_literals;

constexpr int kSteps = 8;
constexpr int kSteadyStep = 5;

struct SimulatedSteady : GpuTest {
  // A job that has failed leaves messages behind.
  void TearDown() override {
    EXPECT_EQ(Simulator::instance().nccl().open_communicators, 0);
    Simulator::instance().nccl().clear();
  }
};

JobOptions on_four_gpus(std::uint64_t seed = 1) {
  return on_gpus(7, {0, 1, 2, 3}, seed).bucket_bytes(2048).timeout(60s);
}

struct Costs {
  explicit Costs(const Job& job)
      : rounds(detail::Runtime::of(job)->process_group().transport().rounds()),
        reads(Simulator::instance().host_reads) {}
  bool operator==(const Costs&) const = default;

  std::int64_t rounds;
  std::int64_t reads;
};

struct Training {
  std::string digest;
  /// A letter for each step: "s" if it had no Gloo round and no wait, "w" if it had only waits, and
  /// else "l".
  std::string steps;
};

template <typename Make, typename LossOf>
Training train(const JobOptions& options, const Make& make, const LossOf& loss_of,
               const DetDDPOptions& ddp_options = {}) {
  const Job job(options);
  DetDDP ddp(job, make, ddp_options);
  torch::optim::AdamW optimizer(ddp.parameters());
  Training training;
  std::vector<at::Tensor> results;
  for (int step = 0; step < kSteps; ++step) {
    const auto [data, target] = random_examples(21);
    const auto batch = scatter(job, data, target);
    const Costs before(job);
    optimizer.zero_grad();
    results.push_back(ddp.forward_backward(
        batch, [&](auto& replica, const Example& shard) { return loss_of(replica, shard, step); }));
    ddp.step(optimizer);
    const Costs after(job);
    training.steps += after.rounds > before.rounds ? "l" : after == before ? "s" : "w";

    for (const at::Tensor& parameter : ddp.parameters()) {
      results.push_back(parameter.grad());
    }
    // One process alone may ask.
    if (job.process() == 1) {
      for (const auto& [name, sum] : ddp.metrics().sums) {
        results.push_back(sum);
      }
      std::ranges::copy(ddp.metrics().outputs, std::back_inserter(results));
    }
  }
  training.digest = digest(*ddp.module(), optimizer) + digest(results);
  barrier(job);
  return training;
}

// Returns the steps.
template <typename... Arguments>
std::string expect_the_bits_of_lockstep(const JobOptions& options, const Arguments&... arguments) {
  const Training steady = train(options, arguments...);
  const Training lockstep = train(JobOptions(options).lockstep(true), arguments...);
  EXPECT_EQ(steady.digest, lockstep.digest);
  EXPECT_EQ(lockstep.steps, std::string(kSteps, 'l'));
  return steady.steps;
}

constexpr auto kPlainLoss = [](auto& replica, const Example& shard, int /*step*/) {
  return kClassify(replica, shard);
};

TEST_F(SimulatedSteady, EachBatchnormPolicyKeepsItsBitsWithNoRoundAndNoWait) {
  if (!in_processes(3)) {
    return;
  }
  for (const auto policy :
       {BatchNormPolicy::Average, BatchNormPolicy::Broadcast, BatchNormPolicy::Sync}) {
    EXPECT_EQ(expect_the_bits_of_lockstep(on_four_gpus().batchnorm(policy), noisy_net, kPlainLoss),
              "llssssss");
  }
  EXPECT_NE(train(on_four_gpus(), noisy_net, kPlainLoss).digest,
            train(on_four_gpus(2), noisy_net, kPlainLoss).digest);
}

TEST_F(SimulatedSteady, SoDoMetricsOutputsStateAndGathers) {
  if (!in_processes(3)) {
    return;
  }
  const auto loss_of = [](auto& replica, const Example& shard, int step) {
    const at::Tensor features = replica->forward(shard.data);
    replica.record("on the GPU", features.sum(0));
    if (step >= kSteadyStep && replica.rank() == step) {
      replica.record(concat("new in ", step), 1);
    }
    return std::tuple(features.mm(replica.gather(features).t()).logsumexp(1).mean(), features > 0);
  };
  EXPECT_EQ(expect_the_bits_of_lockstep(
                on_four_gpus(), [] { return std::make_shared<Stateful>(); }, loss_of,
                DetDDPOptions()
                    .combine("usage", Combine::Sum)
                    .combine("low", Combine::Min)
                    .gathers(true)),
            "llssssss");
}

TEST_F(SimulatedSteady, OnlyAProcessThatLacksAGradientOrACountWaits) {
  if (!in_processes(2)) {
    return;
  }
  // The first layer serves no rank in step 4, and only process 1's in step 6.
  const auto skipping = [](auto& replica, const Example& shard, int step) {
    const bool skips = step == 4 || (step == 6 && replica.rank() < 5);
    const at::Tensor hidden = replica->layer(0, shard.data);
    return replica->layer(2, skips ? hidden.detach() : hidden).square().mean();
  };
  const auto make = [] { return std::make_shared<Custom>(plain_net(), nullptr); };
  const bool is_first = detail::variable("RANK") == "0";
  EXPECT_EQ(expect_the_bits_of_lockstep(on_four_gpus(), make, skipping),
            is_first ? "llsswsws" : "llsswsss");

  const auto counting = [](auto& replica, const Example& shard, int step) {
    return Loss::sum(kClassify(replica, shard), step == 6 ? 0 : replica.rank() + step);
  };
  EXPECT_EQ(expect_the_bits_of_lockstep(on_four_gpus(), noisy_net, counting), "llwwwwww");
}

TEST_F(SimulatedSteady, WhatChangesInEveryProcessReturnsToLockstep) {
  if (!in_processes(2)) {
    return;
  }
  const auto make = [] {
    nn::Sequential model = plain_net();
    model->register_buffer("counter", torch::zeros({}));
    return model;
  };
  const auto counting = [](auto& replica, const Example& shard, int step) {
    if (step == kSteadyStep) {
      replica->buffers().front().add_(1);
    }
    return kClassify(replica, shard);
  };
  EXPECT_EQ(expect_the_bits_of_lockstep(on_four_gpus(), make, counting), "llssslll");

  const auto ragged = [](auto& replica, const Example& shard, int /*step*/) {
    return replica.gather(replica->forward(shard.data).narrow(0, 0, replica.rank() % 3)).sum();
  };
  EXPECT_EQ(
      expect_the_bits_of_lockstep(on_four_gpus(), plain_net, ragged, DetDDPOptions().gathers(true)),
      "llllllll");

  const Job job(on_four_gpus());
  DetDDP ddp(job, plain_net);
  const auto [data, target] = random_examples(21);
  for (int step = 0; step < kSteps; ++step) {
    const auto run = [&, batch = scatter(job, data, target)] {
      ddp.forward_backward(batch, [&](auto& replica, const Example& shard) {
        TORCH_CHECK(step != kSteadyStep, "planted");
        return kClassify(replica, shard);
      });
    };
    EXPECT_EQ(static_cast<bool>(refused<ReplicaError>(run, {"replica 0", "planted"})),
              step == kSteadyStep);
  }
  EXPECT_EQ(ddp.steps(), kSteps - 1);
  barrier(job);
}

struct FailingData : torch::data::Dataset<FailingData> {
  explicit FailingData(bool planted) : fails(planted) {}
  Example get(std::size_t index) override {
    TORCH_CHECK(!fails || index != (21 * kSteadyStep) + 20, "planted in the data");
    return {torch::randn({kFeatures}), torch::tensor(0, at::kLong)};
  }
  std::optional<std::size_t> size() const override { return 21 * kSteps; }
  bool fails;
};

// The fault comes in a steady step of process 1, which of two has the ranks 4 to 6.
void expect_the_job_to_end(const std::string& fault, const JobOptions& options, Words words) {
  SCOPED_TRACE(fault);
  const ScratchFolder folder;
  const Job job(options);
  DetDDP ddp(job, noisy_net);
  auto loader =
      make_data_loader(FailingData(fault == "data").map(torch::data::transforms::Stack<>()),
                       DetSampler(job, 21 * kSteps, 21, SamplerOptions().shuffle(false)));
  Checkpoint checkpoint(job);
  checkpoint.add(ddp);
  const auto train_and_save = [&] {
    for (auto& batch : loader.epoch(0)) {
      const bool is_due = job.process() == 1 && batch.shape.index == kSteadyStep;
      if (is_due && fault == "weights") {
        std::ranges::for_each(ddp.parameters(), [](const auto& weight) { weight.data().add_(1); });
      } else if (is_due && fault == "draws") {
        torch::rand({1});
      } else if (is_due && fault == "skip") {
        continue;
      } else if (is_due && fault == "barrier") {
        barrier(job);
      } else if (is_due && fault == "frozen") {
        ddp.parameters().back().requires_grad_(false);
      }
      ddp.forward_backward(batch, [&](auto& replica, const Example& shard) {
        TORCH_CHECK(!is_due || fault != "callback" || replica.rank() != 5, "planted");
        if (is_due && fault == "metric") {
          replica.record("large", torch::zeros({10000}));
        }
        return kClassify(replica, shard);
      });
    }
    checkpoint.save(folder.path() / "run");
  };
  EXPECT_TRUE(refused(train_and_save, words));
  EXPECT_FALSE(std::filesystem::exists(folder.path() / "run"));
  EXPECT_TRUE(refused([&] { barrier(job); }, words));
}

TEST_F(SimulatedSteady, AFaultInOneProcessEndsTheJobInAllWithItsCause) {
  if (!in_processes(2)) {
    return;
  }
  expect_the_job_to_end("callback", on_four_gpus(), {"replica 5 failed", "planted", "lockstep"});
  expect_the_job_to_end("callback", on_four_gpus().batchnorm(BatchNormPolicy::Sync),
                        {"replica 5 failed", "planted", "lockstep"});
  expect_the_job_to_end("data", on_four_gpus(), {"rank 6", "planted in the data", "lockstep"});
  expect_the_job_to_end("metric", on_four_gpus(), {"process 1 had far larger metrics", "lockstep"});
  expect_the_job_to_end("weights", on_four_gpus(), {"process 1 has other weights"});
  expect_the_job_to_end("draws", on_four_gpus(), {"process 1 took", "main random stream"});
  expect_the_job_to_end("skip", on_four_gpus(), {"batch 6 of epoch 0", "batch 5 of epoch 0"});
}

TEST_F(SimulatedSteady, SoDoesAnotherCallInOneProcess) {
  if (!in_processes(3)) {
    return;
  }
  expect_the_job_to_end("barrier", on_four_gpus(),
                        {"process 1 is at [barrier]", "process 2 is at [DetDDP::forward_backward"});
  expect_the_job_to_end("frozen", on_four_gpus(), {"process 1 is at", "the same calls"});
}

TEST_F(SimulatedSteady, SoDoesAnErrorFromOutsideTheReplicas) {
  if (!in_processes(2)) {
    return;
  }
  const Job job(on_four_gpus());
  DetDDP ddp(job, plain_net);
  const auto [data, target] = random_examples(21);
  const auto batch = scatter(job, data, target);
  const auto step = [&](std::int64_t size) {
    ddp.forward_backward(batch, [&](auto& replica, const Example& shard) {
      replica.record("uneven", torch::zeros({size}));
      return Loss::sum(kClassify(replica, shard), 1);
    });
  };
  for (int count = 0; count < kSteadyStep; ++count) {
    step(2);
  }
  EXPECT_TRUE(refused([&] { step(2 + job.process()); }, {"uneven"}));
  EXPECT_TRUE(refused([&] { barrier(job); }, {"uneven", "lockstep"}));
}

TEST_F(SimulatedSteady, InLockstepALoopCanCatchThatFaultAndGoOn) {
  if (!in_processes(2)) {
    return;
  }
  const auto failing = [](auto& replica, const Example& shard) {
    TORCH_CHECK(replica.rank() != 5, "planted");
    return kClassify(replica, shard);
  };
  const Job job(on_four_gpus().lockstep(true));
  DetDDP ddp(job, noisy_net);
  const auto [data, target] = random_examples(21);
  const auto batch = scatter(job, data, target);
  for (int step = 0; step < kSteps; ++step) {
    if (step == kSteadyStep) {
      EXPECT_TRUE(
          refused<ReplicaError>([&] { ddp.forward_backward(batch, failing); }, {"planted"}));
    }
    ddp.forward_backward(batch, kClassify);
  }
  EXPECT_EQ(ddp.steps(), kSteps);
}

TEST_F(SimulatedSteady, ABarrierAndTheJobsEndWaitForGradientsThatStillTravel) {
  if (!in_processes(2)) {
    return;
  }
  FileNccl& nccl = Simulator::instance().nccl();
  for (const bool ends : {false, true}) {
    std::optional<Job> job(std::in_place, on_four_gpus());
    DetDDP ddp(*job, plain_net);
    nccl.streams_hang = true;
    ddp.forward(random_examples(21).data.to(job->device())).sum().backward();
    auto open_at_arrival = std::async(std::launch::async, [&] {
      std::this_thread::sleep_for(500ms);
      const std::int64_t open = nccl.open_communicators;
      nccl.streams_hang = false;
      return open;
    });
    ends ? job.reset() : barrier(*job);
    EXPECT_FALSE(nccl.streams_hang);
    EXPECT_EQ(open_at_arrival.get(), 1);
  }
}

TEST_F(SimulatedSteady, TheWatchdogEndsAHangThatNoHostWaitsFor) {
  if (!in_processes(2)) {
    return;
  }
  FileNccl& nccl = Simulator::instance().nccl();
  at::Tensor earlier;
  at::Tensor last;
  {
    const Job job(on_four_gpus().timeout(4s));
    DetDDP ddp(job, plain_net);
    const auto [data, target] = random_examples(21);
    const auto batch = scatter(job, data, target);
    for (int step = 0; step < kSteadyStep; ++step) {
      earlier = ddp.forward_backward(batch, kClassify);
    }
    ddp.metrics();
    nccl.streams_hang = true;
    last = ddp.forward_backward(batch, kClassify);
    for (int look = 0; look < 600 && nccl.open_communicators > 0; ++look) {
      std::this_thread::sleep_for(100ms);
    }
    EXPECT_EQ(nccl.open_communicators, 0);
    nccl.streams_hang = false;
    EXPECT_TRUE(
        refused([&] { ddp.forward_backward(batch, kClassify); }, {"did not answer in time"}));
  }
  EXPECT_GT(earlier.item<double>(), 0);
  EXPECT_TRUE(refused([&] { last.item<double>(); }, {"did not answer in time"}));
}

}  // namespace
}  // namespace detddp::test
