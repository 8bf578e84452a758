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

// The weight's gradient has five terms, so their order shows.
struct UsesAViewAndItsBase : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    const auto block = [this](const at::Tensor& y) { return layer(layer(y).mm(view)); };
    return layer((recomputes ? recompute(block, layer(x)) : block(layer(x))).mm(view)).tanh();
  }

  nn::Linear layer = register_module("layer", nn::Linear(kFeatures, kFeatures));
  at::Tensor view = layer->weight.t();
  bool recomputes = false;
};

TEST(Copies, AStoredViewGivesTheSameBitsOnAnyNumberOfThreads) {
  for (const bool recomputes : {false, true}) {
    const auto train = [&](std::int64_t replicas, std::int64_t threads, bool has_copies) {
      const Job job(layout(replicas, threads).on_notice([](const std::string& /*notice*/) {}));
      const auto make = make_module<UsesAViewAndItsBase>;
      DetDDP ddp = has_copies ? DetDDP(job, make) : DetDDP(job, make());
      ddp.for_each_copy([&](auto& module) { module.recomputes = recomputes; });
      torch::optim::SGD optimizer(ddp.parameters(), 0.1);
      for (int step = 0; step < 4; ++step) {
        const auto [data, target] = random_examples(12);
        optimizer.zero_grad();
        ddp.forward_backward(scatter(job, data, target), kReconstruct);
        ddp.forward(data).square().mean().backward();
        optimizer.step();
      }
      return digest(*ddp.module());
    };
    const std::string expected = train(4, 1, /*has_copies=*/true);
    EXPECT_EQ(train(4, 2, /*has_copies=*/true), expected);
    EXPECT_EQ(train(4, 4, /*has_copies=*/true), expected);
    EXPECT_EQ(train(4, 2, /*has_copies=*/false), expected);
    EXPECT_NE(train(3, 2, /*has_copies=*/true), expected);
  }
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

struct MergedInEval : nn::Module {
  void train(bool on) override {
    const torch::NoGradGuard no_grad;
    if (on != is_training()) {
      weight.add_(update, on ? -1 : 1);
    }
    Module::train(on);
    dropout->train();
  }
  at::Tensor forward(const at::Tensor& x) { return x.mm(is_training() ? weight + update : weight); }

  at::Tensor weight = register_parameter("weight", torch::randn({kFeatures, kFeatures}), false);
  at::Tensor update = register_parameter("update", torch::randn({kFeatures, kFeatures}));
  nn::Dropout dropout = register_module("dropout", nn::Dropout());
};

TEST(Copies, AnOverrideOfTrainActsOnceAndEvaluateUndoesIt) {
  Notices notices;
  const Job job(notices.of(layout(4, 4)));
  const auto plain = twin_from(make_module<MergedInEval>);
  DetDDP ddp(job, make_module<MergedInEval>);
  const Example batch = random_examples(8);
  const at::Tensor expected = plain->forward(batch.data).detach();
  const std::string before = digest(ddp.parameters());

  const Metrics metrics =
      ddp.evaluate(scatter(job, batch.data, batch.target), [](auto& replica, const Example& shard) {
        replica.record("output", replica->forward(shard.data).sum(0));
        replica.record("dropping", replica->dropout->is_training());
      });
  EXPECT_TRUE(close_to(metrics.sum("output"), expected.sum(0).to(at::kDouble), 1e-5));
  EXPECT_EQ(metrics.sum("dropping").item<int>(), 4);
  EXPECT_EQ(digest(ddp.parameters()), before);
  EXPECT_TRUE(ddp.is_training());

  ddp.eval();
  EXPECT_TRUE(close_to(ddp.forward(batch.data), expected, 1e-5));
  ddp.train();
  EXPECT_TRUE(trains_like(job, ddp, plain));
  EXPECT_EQ(notices.text, "");
}

struct Annealed : nn::Cloneable<Annealed> {
  void reset() override {}
  at::Tensor forward(const at::Tensor& x) const { return x * shared; }

  at::Tensor shared = torch::ones({1});
};

TEST(Copies, ForEachCopyWritesOnceToATensorThatClonesShare) {
  for (const std::int64_t threads : {1, 3}) {
    const Job job(layout(3, threads));
    DetDDP ddp(job, std::make_shared<Annealed>());
    ddp.for_each_copy([](Annealed& module) { module.shared.mul_(0.5); });
    EXPECT_TRUE(same_bits(ddp.forward(torch::ones({3})), torch::full({3}, 0.5)));
  }
}

}  // namespace
}  // namespace detddp::test
