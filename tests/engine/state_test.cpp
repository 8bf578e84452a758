// State that a forward changes.

#include "support/programs.h"
#include "support/reference.h"

namespace detddp::test {
namespace {

struct PowerIterationImpl : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor next = weight.detach().mv(u);
    u = next / next.norm();
    return x.mm(weight / weight.mv(u).norm());
  }

  at::Tensor weight = register_parameter("weight", torch::randn({kFeatures, kFeatures}));
  at::Tensor u = register_buffer("u", torch::randn({kFeatures}));
};
TORCH_MODULE(PowerIteration);

nn::Sequential spectral_net() { return nn::Sequential(PowerIteration(), nn::Tanh()); }

TEST(State, ABufferThatIsAssignedInForwardOrBetweenStepsIsKept) {
  std::set<std::string> digests;
  for (const auto& [threads, has_copies] : {std::pair{1, true}, {4, true}, {1, false}}) {
    Notices notices;
    const Job job(notices.of(layout(4, threads)));
    nn::Sequential plain = twin_from(spectral_net);
    DetDDP ddp = has_copies ? DetDDP(job, spectral_net) : DetDDP(job, spectral_net());
    auto& layer = ddp.module()->at<PowerIterationImpl>(0);
    auto& plain_layer = plain->at<PowerIterationImpl>(0);
    EXPECT_TRUE(trains_like(job, ddp, plain));
    const at::Tensor ones = torch::ones({kFeatures});
    plain_layer.u = layer.u = ones;
    EXPECT_TRUE(trains_like(job, ddp, plain));
    EXPECT_EQ(ones.sum().item<int>(), kFeatures);

    const at::Tensor x = torch::randn({8, kFeatures});
    ddp.module()->zero_grad();
    plain->zero_grad();
    (ddp.forward(x) * ddp.forward(x)).mean().backward();
    (plain->forward(x) * plain->forward(x)).mean().backward();
    EXPECT_TRUE(same_gradients(*ddp.module(), *plain, 1e-4));
    EXPECT_TRUE(close_to(layer.named_buffers()["u"], plain_layer.u, 1e-5));
    EXPECT_EQ(notices.text, "");
    digests.insert(digest(*ddp.module()));
  }
  EXPECT_EQ(digests.size(), 1);
}

struct Observer : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    used += torch::one_hot(x.argmax(1), kFeatures).sum(0);
    average.lerp_(x.mean(0), 0.25);
    lowest = lowest.minimum(x.min());
    highest.copy_(highest.maximum(x.max()));
    calls += 1;
    return x * scale;
  }

  at::Tensor scale = register_parameter("scale", torch::randn({1}));
  at::Tensor used = register_buffer("used", torch::zeros({kFeatures}, torch::kLong));
  at::Tensor average = register_buffer("average", torch::zeros({kFeatures}));
  at::Tensor lowest = register_buffer("lowest", torch::full({}, INFINITY));
  at::Tensor highest = register_buffer("highest", torch::full({}, -INFINITY));
  at::Tensor calls = register_buffer("calls", torch::zeros({}));
};

nn::Sequential observed_net() { return nn::Sequential(std::make_shared<Observer>()); }

void expect_the_whole_batchs_state(const JobOptions& options) {
  Notices notices;
  const Job job(notices.of(options));
  nn::Sequential plain = twin_from(observed_net);
  DetDDP ddp(job, observed_net,
             DetDDPOptions()
                 .combine("used", Combine::Sum)
                 .combine("0.average", Combine::Mean)
                 .combine("lowest", Combine::Min)
                 .combine("highest", Combine::Max));
  EXPECT_TRUE(trains_like(job, ddp, plain));
  const auto& found = ddp.module()->at<Observer>(0);
  const auto& expected = plain->at<Observer>(0);
  EXPECT_EQ(digest({found.used, found.lowest, found.highest, found.calls}),
            digest({expected.used, expected.lowest, expected.highest, expected.calls}));
  EXPECT_TRUE(close_to(found.average, expected.average, 1e-5));
  EXPECT_EQ(notices.text, "");
}

// Five replicas have uneven shards.
TEST(State, RulesGiveWhatTheWholeBatchWould) {
  expect_the_whole_batchs_state(layout(5, 1));
  expect_the_whole_batchs_state(layout(5, 3));
}

TEST(State, RulesHoldAcrossProcesses) {
  if (in_processes(3)) {
    expect_the_whole_batchs_state(layout(5, 1));
  }
}

TEST(State, ChangesThatAreLostAreReportedUnlessARuleSaysSo) {
  Notices notices;
  const Job job(notices.of(layout(4, 2)));
  DetDDP ddp(job, observed_net, DetDDPOptions().combine("average", Combine::First));
  ddp.forward(torch::eye(kFeatures));
  EXPECT_TRUE(mentions(notices.text, {"\"0.used\"", "rank 0", "combine(\"used\", Combine::Sum)"}));
  EXPECT_FALSE(mentions(notices.text, {"average"}));
  EXPECT_FALSE(mentions(notices.text, {"calls"}));
  EXPECT_EQ(ddp.module()->at<Observer>(0).used.sum().item<int>(), 2);
}

TEST(State, ARuleForAWrongNameIsRefused) {
  const Job job(layout(4, 2));
  const auto wrap = [&](const char* name) {
    return [&, name] { DetDDP(job, noisy_net, DetDDPOptions().combine(name, Combine::Sum)); };
  };
  EXPECT_TRUE(refused(wrap("eight"), {"\"eight\"", "no such buffer"}));
  EXPECT_TRUE(refused(wrap("running_mean"), {"running_mean", "batchnorm policy"}));
}

TEST(State, ACallbackMayWriteToAParameterThatHasARule) {
  const Job job(layout(4, 4));
  DetDDP ddp(job, plain_net, DetDDPOptions().combine("2.bias", Combine::Sum));
  const at::Tensor before = ddp.parameters().back().detach().clone();
  const auto [data, target] = random_examples(8);
  ddp.forward_backward(scatter(job, data, target), [](auto& replica, const Example& shard) {
    replica->parameters().back().detach().add_(replica.rank());
    return kClassify(replica, shard);
  });
  EXPECT_TRUE(close_to(ddp.parameters().back(), before + 6, 1e-6));
}

TEST(State, AWriteToAParameterOnALaterStepIsReportedOrRefused) {
  Notices notices;
  const Job job(notices.of(layout(3, 1)));
  DetDDP ddp(job, plain_net);
  const auto step = [&](void (*write)(const at::Tensor&)) {
    const auto [data, target] = random_examples(6);
    ddp.forward_backward(scatter(job, data, target), [&](auto& replica, const Example& shard) {
      write(replica->parameters().back());
      return kClassify(replica, shard);
    });
  };
  step([](const at::Tensor& /*bias*/) {});
  EXPECT_TRUE(
      refused([&] { step([](const at::Tensor& bias) { bias.set_data(bias.detach() + 1); }); },
              {"wrote to the parameter \"2.bias\"", "combine"}));
  EXPECT_EQ(notices.text, "");
  step([](const at::Tensor& bias) { bias.data().add_(1); });
  EXPECT_TRUE(mentions(notices.text, {"\"2.bias\" with data()", "combine"}));
}

TEST(State, WritesToTensorsThatBelongToNoReplicaAreReported) {
  const auto notices_of = [](std::int64_t threads, const auto& write) {
    Notices notices;
    const Job job(notices.of(layout(4, threads)));
    DetDDP ddp(job, noisy_net);
    const auto [data, target] = random_examples(8);
    std::mutex mutex;
    ddp.forward_backward(scatter(job, data, target), [&](auto& replica, Example& shard) {
      const std::scoped_lock lock(mutex);
      write(replica, shard);
      return kClassify(replica, shard);
    });
    return notices.text;
  };
  nn::BatchNorm1d teacher(kFeatures);
  const at::Tensor totals = torch::zeros({2, 4});
  const auto teach = [&](auto& /*replica*/, Example& shard) { teacher(shard.data); };
  EXPECT_TRUE(mentions(notices_of(1, teach), {"aten::batch_norm", "eval mode", "replica.local"}));
  teacher->eval();
  EXPECT_EQ(notices_of(4, teach), "");
  EXPECT_TRUE(mentions(notices_of(2, [&](auto& /*replica*/, auto& /*shard*/) { totals.add_(1); }),
                       {"aten::add_", "replica.record"}));
  EXPECT_EQ(notices_of(4,
                       [&](auto& replica, Example& shard) {
                         totals.select(1, replica.rank()).add_(shard.data.relu_().sum());
                       }),
            "");
  EXPECT_TRUE(mentions(
      notices_of(1, [](auto& replica, auto& /*shard*/) { replica->parameters()[0].data().neg_(); }),
      {"parameter \"0.weight\"", "aten::neg_"}));
}

}  // namespace
}  // namespace detddp::test
