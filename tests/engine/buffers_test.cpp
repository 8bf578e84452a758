#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

constexpr auto kMeanOutput = [](auto& replica, const Example& shard) {
  return replica->forward(shard.data).mean();
};

// Shards of 3 and 2 samples, with means 0 and 10.
Batch<Example> far_apart(const Job& job) {
  return scatter(job, torch::tensor({-1.0, 0.0, 1.0, 9.0, 11.0}).unsqueeze(1), torch::zeros({5}));
}

TEST(Buffers, RunningStatisticsFollowThePolicy) {
  struct Case {
    BatchNormPolicy policy;
    double mean;
    double variance;
  };
  for (const auto& [policy, mean, variance] :
       {Case{BatchNormPolicy::Average, 4, 1.4}, Case{BatchNormPolicy::Broadcast, 0, 1},
        Case{BatchNormPolicy::Sync, 4, 31}}) {
    const Job job(layout(2, 2).batchnorm(policy));
    const nn::BatchNorm1d model(1);
    DetDDP ddp(job, model);
    for (int step = 0; step < 150; ++step) {
      ddp.forward_backward(far_apart(job), kMeanOutput);
    }
    EXPECT_NEAR(model->running_mean.item<double>(), mean, 1e-4);
    EXPECT_NEAR(model->running_var.item<double>(), variance, 1e-4);
    EXPECT_EQ(model->num_batches_tracked.item<int>(), 150);
  }
}

TEST(Buffers, OneReplicaGivesPlainLibTorchsBits) {
  const Job job(layout(1, 1));
  const nn::BatchNorm1d model(kFeatures);
  nn::BatchNorm1d reference(kFeatures);
  DetDDP ddp(job, model);
  for (int step = 0; step < 3; ++step) {
    const Example whole = random_examples(7);
    ddp.forward_backward(scatter(job, whole.data, whole.target), kClassify);
    kClassify(reference, whole).backward();
  }
  EXPECT_EQ(digest(*model), digest(*reference));
  EXPECT_TRUE(same_bits(model->weight.grad(), reference->weight.grad()));
}

TEST(Buffers, AFrozenLayerInATrainingModelKeepsItsBits) {
  const Job job(layout(3, 2));
  const nn::Sequential model = noisy_net();
  DetDDP ddp(job, model);
  const auto [data, target] = random_examples(11);
  ddp.forward_backward(scatter(job, data, target), kClassify);
  model->ptr(2)->eval();
  const std::string before = digest(model->buffers());
  ddp.forward_backward(scatter(job, data, target), kClassify);
  EXPECT_EQ(digest(model->buffers()), before);
  ddp.train();
  ddp.forward_backward(scatter(job, data, target), kClassify);
  EXPECT_NE(digest(model->buffers()), before);
}

TEST(Buffers, EveryReplicaStartsFromTheWrappedModulesAndRankZerosChangeIsKept) {
  struct Counter : nn::Module {
    at::Tensor forward(const at::Tensor& input) {
      return seen.add_(input.sum()).clone().expand({1});
    }
    at::Tensor seen = register_buffer("seen", torch::zeros({}));
  };
  const Job job(layout(3, 1));
  DetDDP ddp(job, [] { return std::make_shared<Counter>(); });
  const at::Tensor input = torch::tensor({1.0, 2.0, 3.0});
  EXPECT_TRUE(same_bits(ddp.forward(input), input));
  EXPECT_TRUE(same_bits(ddp.forward(input), input + 1));
  ddp.module()->seen.fill_(10);
  EXPECT_TRUE(same_bits(ddp.forward(input), input + 10));
  EXPECT_EQ(ddp.module()->seen.item<int>(), 11);
}

TEST(Evaluation, CountsEachSampleOnceInEvalMode) {
  struct Numbers : torch::data::Dataset<Numbers, std::int64_t> {
    std::int64_t get(std::size_t index) override { return static_cast<std::int64_t>(index); }
    std::optional<std::size_t> size() const override { return 10; }
  };
  const auto count = [](auto& replica, const std::vector<std::int64_t>& shard) {
    replica.record("seen", torch::bincount(torch::tensor(shard), {}, 10));
    replica.record("training", replica->is_training() || at::GradMode::is_enabled());
    for (const std::int64_t number : shard) {
      replica.record("number", number);
    }
  };
  for (const std::int64_t replicas : {1, 3, 4}) {
    const Job job(layout(replicas, 2));
    DetDDP ddp(job, noisy_net);
    const Metrics metrics =
        ddp.evaluate(make_data_loader(Numbers(), DetSampler(job, 10, 4)).epoch(0), count);
    EXPECT_TRUE(same_bits(metrics.sum("seen"), torch::ones({10}, torch::kLong)));
    EXPECT_EQ(metrics.mean("number"), 4.5);
    EXPECT_EQ(metrics.mean("training"), 0);
    EXPECT_TRUE(ddp.is_training());
    EXPECT_TRUE(refused([&] { metrics.sum("typo"); }, {"typo", "\"seen\""}));

    auto padded =
        make_data_loader(Numbers(), DetSampler(job, 10, 4, SamplerOptions().tail(Tail::Pad)));
    EXPECT_TRUE(refused([&] { ddp.evaluate(padded.epoch(0), count); }, {"Tail::Keep"}));
  }
}

}  // namespace
}  // namespace detddp::test
