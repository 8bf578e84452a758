// Nothing passes from one replica or call to the next.

#include <ATen/autocast_mode.h>

#include <cfenv>

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

TEST(Leaks, EveryReplicaStartsUnderTheCallersModes) {
  for (const std::int64_t threads : {1, 2, 5}) {
    const Job job(layout(5, threads));
    DetDDP ddp(job, plain_net);
    const auto [data, target] = random_examples(10);
    ddp.forward_backward(scatter(job, data, target), [](auto& replica, const Example& shard) {
      replica.record("untouched", at::GradMode::is_enabled() &&
                                      !at::autocast::is_autocast_enabled(at::kCPU) &&
                                      std::fegetround() == FE_TONEAREST);
      at::Tensor loss = kClassify(replica, shard);
      at::GradMode::set_enabled(false);
      at::autocast::set_autocast_enabled(at::kCPU, true);
      std::fesetround(FE_UPWARD);
      return loss;
    });
    EXPECT_EQ(ddp.metrics().sum("untouched").item<int>(), 5);
  }
}

TEST(Leaks, ACallWithoutGradientsIsNoPartOfAnAccumulatedBatch) {
  const Job job(layout(3, 2));
  DetDDP ddp(job, plain_net);
  nn::Sequential reference = plain_net();
  copy_state(*ddp.module(), *reference);
  const Example batch = random_examples(6);
  const Example held_out = random_examples(15);
  const auto watch = [&] {
    const torch::NoGradGuard no_grad;
    ddp.forward_backward(scatter(job, held_out.data, held_out.target), kClassify);
  };
  const at::Tensor loss = ddp.accumulate([&] {
    watch();
    ddp.forward_backward(scatter(job, batch.data, batch.target), kClassify);
    watch();
  });
  const at::Tensor expected = kClassify(reference, batch);
  expected.backward();
  EXPECT_TRUE(same_gradients(*ddp.module(), *reference, 1e-5));
  EXPECT_NEAR(loss.item<double>(), expected.item<double>(), 1e-6);
  EXPECT_NEAR(ddp.accumulate(watch).item<double>(), kClassify(reference, held_out).item<double>(),
              1e-6);
}

TEST(Leaks, AHookThatThrowsLeavesNoGradient) {
  const Job job(layout(3, 2));
  DetDDP ddp(job, noisy_net);
  ddp.parameters().back().register_hook(
      [](const at::Tensor& /*sum*/) { throw Error("not finite"); });
  const Example batch = random_examples(9);
  const auto call = [&] {
    ddp.forward_backward(scatter(job, batch.data, batch.target), kClassify);
  };
  const std::string before = digest(*ddp.module());
  EXPECT_TRUE(refused(call, {"not finite"}));
  EXPECT_EQ(digest(*ddp.module()), before);
  EXPECT_EQ(ddp.steps(), 0);
  EXPECT_TRUE(refused([&] { ddp.accumulate(call); }, {"not finite"}));
  for (const at::Tensor& parameter : ddp.parameters()) {
    EXPECT_FALSE(parameter.grad().defined());
  }
}

// The counts differ, so each shard would choose another scale; with gathers they must share one.
TEST(Leaks, ALargeCountDoesNotOverflowFloat16) {
  for (const bool gathers : {false, true}) {
    const Job job(layout(3, 2));
    DetDDP ddp(job, plain_net, DetDDPOptions().gathers(gathers));
    nn::Sequential reference = plain_net();
    ddp.module()->to(torch::kHalf);
    copy_state(*ddp.module(), *reference);
    const Example batch = random_examples(6);
    ddp.forward_backward(
        scatter(job, batch.data.to(torch::kHalf), batch.target), [&](auto& replica, auto& shard) {
          at::Tensor output = replica->forward(shard.data);
          output = gathers ? replica.gather(output) : output;
          return Loss::mean(output.square().mean(), std::int64_t{1} << (20 + replica.rank()));
        });
    const at::Tensor squares = reference->forward(batch.data).square();
    (gathers ? squares.mean() : squares.view({3, -1}).mean(1).dot(torch::tensor({1., 2., 4.}) / 7))
        .backward();
    EXPECT_TRUE(same_gradients(*ddp.module(), *reference, 1e-2)) << gathers;
  }
}

}  // namespace
}  // namespace detddp::test
