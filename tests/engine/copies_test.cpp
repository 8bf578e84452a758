// A copy computes what the wrapped module would.

#include "support/reference.h"

namespace detddp::test {
namespace {

template <typename Module>
std::shared_ptr<Module> make_module() {
  return std::make_shared<Module>();
}

struct TiedByAView : nn::Module {
  at::Tensor forward(const at::Tensor& x) { return torch::linear(encoder(x) * half, decoder); }

  nn::Linear encoder = register_module("encoder", nn::Linear(kFeatures, 3));
  at::Tensor decoder = encoder->weight.t();
  at::Tensor mask = register_buffer("mask", torch::ones({6}));
  at::Tensor half = mask.narrow(0, 3, 3);
};

TEST(Copies, AStoredViewFollowsItsParameterOrBuffer) {
  Notices notices;
  const Job job(notices.of(layout(4, 2)));
  const auto plain = twin_from(make_module<TiedByAView>);
  DetDDP ddp(job, make_module<TiedByAView>);
  EXPECT_TRUE(trains_like(job, ddp, plain));
  plain->mask[4] = ddp.module()->mask[4] = 0.25;
  EXPECT_TRUE(trains_like(job, ddp, plain));
  EXPECT_EQ(notices.text, "");
}

nn::Sequential leaky_net() {
  return nn::Sequential(nn::Linear(kFeatures, kFeatures), nn::Dropout(0.5), nn::LeakyReLU());
}

TEST(Copies, OptionsThatChangeBeforeOrAfterWrappingAreFollowed) {
  Notices notices;
  const Job job(notices.of(layout(4, 2)));
  nn::Sequential plain = twin_from(leaky_net);
  nn::Sequential model = leaky_net();
  plain[1]->as<nn::Dropout>()->options.p() = model[1]->as<nn::Dropout>()->options.p() = 0;
  DetDDP ddp(job, model, leaky_net);
  for (const double slope : {0.01, 0.5, 2.0}) {
    plain[2]->as<nn::LeakyReLU>()->options.negative_slope(slope);
    model[2]->as<nn::LeakyReLU>()->options.negative_slope(slope);
    EXPECT_TRUE(trains_like(job, ddp, plain));
  }
  EXPECT_EQ(notices.text, "");
}

TEST(Copies, BatchNormWithoutMomentumGivesTheCumulativeAverage) {
  const Job job(layout(3, 2));
  DetDDP ddp(job, nn::BatchNorm1d(kFeatures));
  ddp.forward(torch::randn({6, kFeatures}));
  ddp.module()->reset_running_stats();
  ddp.module()->options.momentum(std::nullopt);
  const at::Tensor batches = torch::randn({4, 9, kFeatures});
  for (const at::Tensor& batch : batches.unbind()) {
    ddp.forward(batch);
  }
  EXPECT_TRUE(close_to(ddp.module()->running_mean, batches.flatten(0, 1).mean(0), 1e-5));
}

}  // namespace
}  // namespace detddp::test
