#include <numbers>

#include "support/programs.h"
#include "support/reference.h"

namespace detddp::test {
namespace {

TEST(WarmupCosine, EachGroupFollowsTheFormula) {
  std::vector<torch::optim::OptimizerParamGroup> groups;
  groups.emplace_back(std::vector{torch::ones({1})}, std::make_unique<torch::optim::SGDOptions>(2));
  groups.emplace_back(std::vector{torch::ones({1})},
                      std::make_unique<torch::optim::SGDOptions>(0.5));
  torch::optim::SGD optimizer(groups, torch::optim::SGDOptions(1));
  WarmupCosineLR scheduler(optimizer, 10, 110, 0.1);
  for (int step = 0; step < 120; ++step, scheduler.step()) {
    const double progress = std::min((step - 10) / 100.0, 1.0);
    const double factor =
        step < 10 ? (step + 1) / 10.0 : 0.1 + (0.45 * (1 + std::cos(std::numbers::pi * progress)));
    EXPECT_NEAR(optimizer.param_groups()[0].options().get_lr(), 2 * factor, 4e-15) << step;
    EXPECT_NEAR(optimizer.param_groups()[1].options().get_lr(), 0.5 * factor, 1e-15) << step;
  }
  EXPECT_TRUE(refused([&] { WarmupCosineLR(optimizer, 5, 5); }, {"warm-up", "between 0 and 4"}));
  EXPECT_TRUE(refused([&] { WarmupCosineLR(optimizer, 0, 5, 2); }, {"floor is 2"}));
}

// The product with the weight is in float16, as under autocast.
at::Tensor half_loss(const nn::LinearImpl& layer, const at::Tensor& data, double factor) {
  return data.to(at::kHalf).mm(layer.weight.to(at::kHalf).t()).to(at::kFloat).mean() * factor;
}

TEST(LossScaler, RescuesGradientsThatFloat16WouldLose) {
  const Job job(layout(3, 2));
  DetDDP ddp(job, [] { return nn::Linear(kFeatures, 4); });
  torch::optim::SGD optimizer(ddp.parameters(), 0.1);
  const auto [data, target] = random_examples(9);
  const auto gradient = [&](double scale) {
    GradScaler scaler(job, GradScalerOptions().init_scale(scale));
    optimizer.zero_grad();
    const at::Tensor loss =
        ddp.forward_backward(scatter(job, data, target), [&](auto& replica, auto& shard) {
          return scaler.scale(half_loss(*replica, shard.data, 1e-8));
        });
    EXPECT_TRUE(close_to(loss, half_loss(*ddp.module(), data, 1e-8).detach(), 1e-3));
    EXPECT_TRUE(scaler.unscale(optimizer));
    return ddp.module()->weight.grad();
  };
  EXPECT_EQ(gradient(1).abs().max().item<double>(), 0);
  EXPECT_TRUE(close_to(gradient(0x1p30), (data.mean(0) * 0.25e-8).expand({4, kFeatures}), 2e-3));
}

TEST(LossScaler, SkipsTheSameStepsOnEveryLayoutAndAcrossAResume) {
  const ScratchFolder folder;
  const auto train_until = [&](const char* name, std::uint64_t until, std::int64_t threads) {
    const Job job(layout(5, threads));
    DetDDP ddp(job, [] { return nn::Linear(kFeatures, 4); });
    torch::optim::Adam optimizer(ddp.parameters());
    GradScaler scaler(job, GradScalerOptions().init_scale(0x1p18).growth_interval(3));
    std::string skips;
    Checkpoint checkpoint(job);
    checkpoint.add(ddp).add(optimizer).add(scaler).add(skips, "skips").resume(folder.path() / name);
    while (ddp.steps() < until) {
      optimizer.zero_grad();
      ddp.forward_backward(
          scatter(job, torch::ones({10, kFeatures}), torch::ones({10})),
          [&](auto& replica, auto& shard) {
            // Only the last replica overflows, from a scale of 2^17 on.
            return scaler.scale(half_loss(*replica, shard.data, replica.rank() == 4 ? 15 : 1));
          });
      const bool is_finite = scaler.unscale(optimizer);
      if (is_finite) {
        ddp.step(optimizer);
      }
      scaler.update();
      skips += is_finite ? '.' : 'x';
    }
    checkpoint.save(folder.path() / name);
    EXPECT_EQ(scaler.skipped_steps(), std::ranges::count(skips, 'x'));
    return std::pair(skips, digest(*ddp.module(), optimizer));
  };
  const auto unbroken = train_until("unbroken", 12, 1);
  EXPECT_EQ(unbroken.first, "xx...x...x..");
  EXPECT_NE(train_until("broken", 4, 2).second, unbroken.second);
  EXPECT_EQ(train_until("broken", 12, 5), unbroken);
  in_processes(3);
}

TEST(LossScaler, AStepOutOfOrderIsRefused) {
  const Job job(layout(3, 1));
  torch::optim::SGD optimizer({torch::ones({1})}, 0.1);
  GradScaler scaler(job);
  EXPECT_TRUE(refused([&] { scaler.update(); }, {"no gradients were unscaled"}));
  ASSERT_TRUE(scaler.unscale(optimizer));
  EXPECT_TRUE(
      refused([&] { static_cast<void>(scaler.unscale(optimizer)); }, {"twice", "update()"}));
  EXPECT_TRUE(
      refused([&] { GradScaler(job, GradScalerOptions().init_scale(1000)); }, {"power of two"}));
}

}  // namespace
}  // namespace detddp::test
