#include <atomic>

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

JobOptions synced(std::int64_t replicas, std::int64_t threads) {
  return layout(replicas, threads).batchnorm(BatchNormPolicy::Sync);
}

// Against float64 on the whole batch: output, both kinds of gradient, and running statistics.
template <typename Layer>
void expect_full_batch(std::int64_t replicas, const at::Tensor& values, double tolerance,
                       const nn::BatchNormOptions& options = 4) {
  const Job job(synced(replicas, 2));
  const Layer model(options);
  Layer reference(options);
  reference->to(torch::kDouble);
  for (const at::Tensor& parameter : model->parameters()) {
    parameter.detach().normal_();
  }
  copy_state(*model, *reference);

  const at::Tensor input = values.clone().requires_grad_();
  const at::Tensor exact_input = values.to(torch::kDouble).requires_grad_();
  const at::Tensor seed = torch::randn_like(values);
  DetDDP ddp(job, model);
  const at::Tensor output = ddp.forward(input);
  const at::Tensor exact_output = reference(exact_input);
  output.backward(seed);
  exact_output.backward(seed.to(torch::kDouble));

  EXPECT_TRUE(close_to(output, exact_output, tolerance));
  EXPECT_TRUE(close_to(input.grad(), exact_input.grad(), tolerance));
  EXPECT_TRUE(same_gradients(*model, *reference, tolerance));
  if (options.track_running_stats()) {
    EXPECT_TRUE(close_to(model->running_mean, reference->running_mean, tolerance));
    EXPECT_TRUE(close_to(model->running_var, reference->running_var, tolerance));
  }
}

TEST(SyncBatchNorm, MatchesFloat64OnTheWholeBatch) {
  const RandomScope scope(StreamKey{1});
  const auto drifting = [](at::IntArrayRef sizes) {
    return torch::randn(sizes).cumsum(0);  // So that the shards' statistics differ.
  };
  for (const std::int64_t replicas : {1, 3, 7}) {
    expect_full_batch<nn::BatchNorm1d>(replicas, drifting({23, 4}), 1e-5);
    expect_full_batch<nn::BatchNorm2d>(replicas, drifting({5, 4, 3, 6}), 1e-5);
    expect_full_batch<nn::BatchNorm3d>(replicas, drifting({8, 4, 2, 3, 2}), 1e-5);
  }
  const at::Tensor images = drifting({7, 4, 5, 5});
  expect_full_batch<nn::BatchNorm2d>(3, images.contiguous(torch::MemoryFormat::ChannelsLast), 1e-5);
  expect_full_batch<nn::BatchNorm2d>(3, images.to(torch::kBFloat16), 0.01);
  expect_full_batch<nn::BatchNorm2d>(3, images, 1e-5,
                                     nn::BatchNormOptions(4).affine(false).momentum(std::nullopt));
  expect_full_batch<nn::BatchNorm2d>(3, images, 1e-5,
                                     nn::BatchNormOptions(4).track_running_stats(false));
  // The mean of squares minus the squared mean would keep no digit of this variance.
  expect_full_batch<nn::BatchNorm2d>(3, images + 1e4, 2e-3);
}

TEST(SyncBatchNorm, WeighsShardsOfDifferentResolutionAndOneWithNoValues) {
  const Job job(synced(3, 1));
  const std::vector<at::Tensor> inputs = {torch::randn({2, 4, 9}) + 3, torch::randn({0, 4, 5}),
                                          torch::randn({3, 4, 2})};
  const nn::BatchNorm1d model(4);
  DetDDP(job, model)
      .forward_backward(make_batch(job, 3, [&](Range rows) { return inputs[rows.begin]; }),
                        [](auto& replica, const at::Tensor& shard) {
                          return Loss::sum(replica->forward(shard).sin().sum(), shard.numel());
                        });

  nn::BatchNorm1d reference(4);
  reference->to(torch::kDouble);
  const auto as_rows = [](const at::Tensor& input) { return input.transpose(1, 2).flatten(0, 1); };
  reference(torch::cat({as_rows(inputs[0]), as_rows(inputs[2])}).to(torch::kDouble))
      .sin()
      .mean()
      .backward();
  EXPECT_TRUE(same_gradients(*model, *reference, 1e-5));
  EXPECT_TRUE(close_to(model->running_var, reference->running_var, 1e-6));
}

TEST(SyncBatchNorm, AShardWithACountOfZeroFeedsTheStatisticsWhateverItsLoss) {
  const Job job(synced(3, 2));
  const auto make = [] {
    return nn::Sequential(nn::Linear(nn::LinearOptions(kFeatures, 4).bias(false)),
                          nn::BatchNorm1d(4), nn::Linear(4, 1));
  };
  DetDDP ddp(job, make);
  nn::Sequential reference = make();
  copy_state(*ddp.module(), *reference);
  const at::Tensor data = random_examples(9).data;
  const at::Tensor mask = torch::tensor({1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 1.0, 1.0});
  const auto masked_mean = [](const at::Tensor& output, const at::Tensor& weights) {
    return (output.flatten().square() * weights).sum() / weights.sum();
  };
  masked_mean(reference->forward(data), mask).backward();
  for (const bool constant : {false, true}) {
    ddp.module()->zero_grad();
    ddp.forward_backward(scatter(job, data, mask), [&](auto& replica, const Example& shard) {
      const at::Tensor loss = masked_mean(replica->forward(shard.data), shard.target);
      const auto count = shard.target.sum().item<double>();
      return Loss::mean(constant && count == 0 ? torch::zeros({}) : loss, count);
    });
    EXPECT_TRUE(same_gradients(*ddp.module(), *reference, 1e-4));
  }
}

TEST(SyncBatchNorm, ALockHeldAcrossALayerTimesOut) {
  const Job job(synced(2, 1).timeout(std::chrono::milliseconds(200)));
  DetDDP ddp(job, noisy_net);
  std::mutex mutex;
  const auto [data, target] = random_examples(8);
  EXPECT_TRUE(refused(
      [&] {
        ddp.forward_backward(scatter(job, data, target), [&](auto& replica, auto& shard) {
          const std::scoped_lock lock(mutex);
          return kClassify(replica, shard);
        });
      },
      {"did not reach a synchronised layer", "no lock"}));
}

TEST(SyncBatchNorm, InstanceNormAndCallsOutsideAReplicaStayLocal) {
  const Job job(synced(3, 2));
  nn::InstanceNorm1d model(4);
  const at::Tensor input = torch::randn({6, 4, 8}).cumsum(0);
  EXPECT_TRUE(close_to(DetDDP(job, model).forward(input), model(input), 1e-6));
  EXPECT_TRUE(same_bits(nn::BatchNorm1d(4)(input),
                        std::get<0>(at::native_batch_norm(input, {}, {}, {}, {}, true, 0, 1e-5))));
}

TEST(SyncBatchNorm, HoldsInInferenceModeToo) {
  const Job job(synced(3, 2));
  nn::BatchNorm1d model(nn::BatchNormOptions(4).track_running_stats(false));
  DetDDP ddp(job, model);
  const c10::InferenceMode inference;
  const at::Tensor input = torch::randn({6, 4, 8}).cumsum(0);
  EXPECT_TRUE(close_to(ddp.forward(input), model(input), 1e-5));
}

TEST(SyncBatchNorm, NoMoreReplicasComputeAtOnceThanThereAreThreads) {
  const Job job(synced(9, 2));
  std::atomic<int> computing = 0;
  std::atomic<bool> crowded = false;
  const auto work = [&] {
    if (++computing > 2) {
      crowded = true;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    --computing;
  };
  const auto [data, target] = random_examples(18);
  DetDDP(job, noisy_net)
      .forward_backward(scatter(job, data, target), [&](auto& replica, auto& shard) {
        work();
        at::Tensor loss = kClassify(replica, shard);
        work();
        return loss;
      });
  EXPECT_FALSE(crowded);
}

TEST(SyncBatchNorm, AReplicaThatStraysOrThrowsIsNamedAndNobodyHangs) {
  const Job job(synced(4, 2));
  DetDDP ddp(job,
             [] { return nn::ModuleList(nn::BatchNorm1d(kFeatures), nn::BatchNorm1d(kFeatures)); });
  const auto [data, target] = random_examples(12);
  const auto rank_2_takes = [&](const std::vector<std::size_t>& path) {
    ddp.forward_backward(scatter(job, data, target), [&](auto& replica, const Example& shard) {
      at::Tensor x = shard.data;
      for (const std::size_t layer : replica.rank() == 2 ? path : std::vector<std::size_t>{0, 1}) {
        x = replica->template at<nn::BatchNorm1dImpl>(layer).forward(x);
      }
      return x.sin().mean();
    });
  };
  const std::string before = digest(*ddp.module());
  EXPECT_TRUE(refused([&] { rank_2_takes({1, 0}); },
                      {"rank 2 reached batchnorm \"1\"", "rank 0 reached batchnorm \"0\""}));
  EXPECT_TRUE(
      refused([&] { rank_2_takes({0}); }, {"rank 2 reached the backward pass of batchnorm \"0\""}));
  EXPECT_TRUE(refused([&] { rank_2_takes({0, 7}); }, {"replica 2 failed", "out of range"}));
  EXPECT_EQ(digest(*ddp.module()), before);
  rank_2_takes({0, 1});
  EXPECT_NE(digest(*ddp.module()), before);
}

TEST(SyncBatchNorm, AModuleWithoutCopiesIsRefused) {
  const Job job(synced(2, 1));
  EXPECT_TRUE(refused([&] { DetDDP(job, std::make_shared<Custom>(noisy_net(), nullptr)); },
                      {"Sync", "factory"}));
}

}  // namespace
}  // namespace detddp::test
