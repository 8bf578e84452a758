// Every reference here is plain LibTorch on the whole batch.

#include <ATen/autocast_mode.h>

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

namespace F = nn::functional;

constexpr double kRounding = 1e-5;

TEST(Gradients, MatchTheWholeBatchForEvenUnevenAndEmptyShards) {
  for (const std::int64_t replicas : {1, 3, 7, 8}) {
    for (const std::int64_t size : {1, 5, 8, 29}) {
      const Job job(layout(replicas, 3));
      nn::Sequential model = plain_net();
      nn::Sequential reference = plain_net();
      copy_state(*model, *reference);
      const Example whole = random_examples(size);
      const at::Tensor loss =
          DetDDP(job, model).forward_backward(scatter(job, whole.data, whole.target), kClassify);
      const at::Tensor expected = kClassify(reference, whole);
      expected.backward();
      EXPECT_TRUE(close_to(loss, expected, kRounding));
      EXPECT_TRUE(same_gradients(*model, *reference, kRounding));
    }
  }
}

struct GradientsOfACopy : testing::Test {
  GradientsOfACopy() { copy_state(*model, *reference); }

  Batch<Example> batch() const { return scatter(job, whole.data, whole.target); }
  Batch<Example> rows(std::int64_t begin, std::int64_t end) const {
    return scatter(job, whole.data.slice(0, begin, end), whole.target.slice(0, begin, end));
  }

  Job job{layout(3, 2)};
  nn::Sequential model = plain_net();
  nn::Sequential reference = plain_net();
  DetDDP<nn::Sequential> ddp{job, model};
  Example whole = random_examples(24);
};

TEST_F(GradientsOfACopy, CountsWeighTheShardsAndACountOfZeroAddsNothing) {
  // The shards keep 1, 7 and 0 targets.
  whole.target.slice(0, 1, 9).fill_(-100);
  whole.target.slice(0, 16).fill_(-100);
  const at::Tensor expected = kClassify(reference, whole);
  expected.backward();
  for (const bool as_mean : {true, false}) {
    model->zero_grad();
    const at::Tensor loss = ddp.forward_backward(batch(), [&](auto& replica, const Example& shard) {
      const auto count = shard.target.ge(0).sum().item<std::int64_t>();
      return as_mean
                 ? Loss::mean(kClassify(replica, shard), count)
                 : Loss::sum(F::cross_entropy(replica->forward(shard.data), shard.target,
                                              F::CrossEntropyFuncOptions().reduction(torch::kSum)),
                             count);
    });
    EXPECT_TRUE(close_to(loss, expected, kRounding));
    EXPECT_TRUE(same_gradients(*model, *reference, kRounding));
  }
  model->zero_grad();
  EXPECT_EQ(
      ddp.forward_backward(batch(), [](auto& r, auto& s) { return Loss::mean(kClassify(r, s), 0); })
          .item<double>(),
      0);
  EXPECT_FALSE(ddp.parameters().front().grad().defined());
}

TEST_F(GradientsOfACopy, ACountMayBeASumOfClassWeights) {
  const at::Tensor weights = torch::tensor({0.1, 1.7, 4.2});
  const auto options = F::CrossEntropyFuncOptions().weight(weights);
  F::cross_entropy(reference->forward(whole.data), whole.target, options).backward();
  ddp.forward_backward(batch(), [&](auto& replica, const Example& shard) {
    return Loss::mean(F::cross_entropy(replica->forward(shard.data), shard.target, options),
                      weights.index_select(0, shard.target).sum().item<double>());
  });
  EXPECT_TRUE(same_gradients(*model, *reference, kRounding));
}

TEST_F(GradientsOfACopy, AParametersHookRunsOnceOnTheSumHoweverTheModelIsCopied) {
  const auto hooked = [](const nn::Sequential& net) {
    net->parameters().front().register_hook(
        [](const at::Tensor& gradient) { return gradient / gradient.norm(); });
    return net;
  };
  const auto custom = [&] {
    const auto module = std::make_shared<Custom>(
        hooked(plain_net()),
        [](Custom& self, const at::Tensor& x) { return self.parts->forward(x); });
    copy_state(*model, *module->parts);
    return module;
  };
  hooked(reference);
  kClassify(reference, whole).backward();
  for (DetDDP<Custom> wrapped : {DetDDP(job, custom), DetDDP(job, custom())}) {
    wrapped.forward_backward(batch(), kClassify);
    EXPECT_TRUE(same_gradients(*wrapped.module()->parts, *reference, kRounding));
    wrapped.module()->zero_grad();
    F::cross_entropy(wrapped.forward(whole.data), whole.target).backward();
    EXPECT_TRUE(same_gradients(*wrapped.module()->parts, *reference, kRounding));
  }
}

TEST_F(GradientsOfACopy, CallsAddToGradAndAccumulateMakesThemOneBatch) {
  const at::Tensor expected = kClassify(reference, whole);
  expected.backward();
  const at::Tensor loss = ddp.accumulate([&] {
    ddp.forward_backward(rows(0, 2), kClassify);
    ddp.forward_backward(rows(2, 15), [](auto& r, const Example& s) {
      return Loss::mean(kClassify(r, s), s.data.size(0));
    });
    ddp.forward_backward(rows(15, 24), kClassify);
  });
  EXPECT_TRUE(close_to(loss, expected, kRounding));
  EXPECT_TRUE(same_gradients(*model, *reference, kRounding));
  EXPECT_EQ(ddp.metrics().samples, 24);

  EXPECT_THROW(ddp.accumulate([&] {
    ddp.forward_backward(batch(), kClassify);
    throw std::logic_error("adds nothing");
  }),
               std::logic_error);
  kClassify(reference, whole).backward();
  ddp.forward_backward(batch(), kClassify);
  EXPECT_TRUE(same_gradients(*model, *reference, kRounding));
}

TEST_F(GradientsOfACopy, StockOptimizerSchedulerAndClippingTrackTheReference) {
  const auto train = [](nn::Sequential& net, const std::function<void()>& backward) {
    torch::optim::SGD optimizer(net->parameters(), torch::optim::SGDOptions(0.5).momentum(0.9));
    torch::optim::StepLR schedule(optimizer, 2, 0.5);
    for (int step = 0; step < 6; ++step) {
      optimizer.zero_grad(/*set_to_none=*/step % 2 == 0);
      backward();
      nn::utils::clip_grad_norm_(net->parameters(), 0.2);
      optimizer.step();
      schedule.step();
    }
    return nn::utils::parameters_to_vector(net->parameters());
  };
  EXPECT_TRUE(close_to(train(model, [&] { ddp.forward_backward(batch(), kClassify); }),
                       train(reference, [&] { kClassify(reference, whole).backward(); }),
                       kRounding));
}

TEST_F(GradientsOfACopy, CopiesFollowFreezingNewStorageAndANewDtype) {
  ddp.forward_backward(batch(), kClassify);
  const at::Tensor bias = torch::randn({kClasses});
  for (const nn::Sequential& net : {model, reference}) {
    net.ptr()->zero_grad();
    net->parameters().front().set_requires_grad(false);
    net->parameters().back().set_data(bias.clone());
    net.ptr()->to(torch::kDouble);
  }
  whole.data = whole.data.to(torch::kDouble);
  ddp.forward_backward(batch(), kClassify);
  kClassify(reference, whole).backward();
  EXPECT_TRUE(same_gradients(*model, *reference, 1e-13));
  EXPECT_FALSE(model->parameters().front().grad().defined());
}

TEST_F(GradientsOfACopy, HalfPrecisionKeepsItsDtype) {
  model->to(torch::kBFloat16);
  copy_state(*model, *reference);
  kClassify(reference, whole).backward();
  whole.data = whole.data.to(torch::kBFloat16);
  ddp.forward_backward(batch(), kClassify);
  EXPECT_EQ(model->parameters().front().grad().dtype(), torch::kBFloat16);
  EXPECT_TRUE(same_gradients(*model, *reference, 0.03));
}

TEST_F(GradientsOfACopy, ReplicasFollowTheCallersModesAndNothingLeaks) {
  const auto modes = [&] {
    ddp.forward_backward(batch(), [](auto& replica, const Example& shard) {
      const at::Tensor output = replica->forward(shard.data);
      replica.record("modes",
                     torch::tensor({output.requires_grad(), output.dtype() == torch::kBFloat16,
                                    replica->is_training()}));
      return F::cross_entropy(output, shard.target);
    });
    return ddp.metrics().sum("modes");
  };
  {
    const torch::NoGradGuard no_grad;
    EXPECT_TRUE(same_bits(modes(), torch::tensor({0, 0, 3})));
  }
  {
    const c10::InferenceMode inference;
    EXPECT_TRUE(same_bits(modes(), torch::tensor({0, 0, 3})));
  }
  EXPECT_FALSE(model->parameters().front().grad().defined());
  at::autocast::set_autocast_enabled(torch::kCPU, true);
  EXPECT_TRUE(same_bits(modes(), torch::tensor({3, 3, 3})));
  at::autocast::set_autocast_enabled(torch::kCPU, false);
  kClassify(reference, whole).backward();
  EXPECT_TRUE(same_gradients(*model, *reference, 0.03));
  ddp.eval();
  EXPECT_TRUE(same_bits(modes(), torch::tensor({3, 0, 0})));
}

TEST_F(GradientsOfACopy, ASecondModelAndAGradientPenaltyWork) {
  nn::Linear front(kFeatures, kFeatures);
  const DetDDP wrapped_front(job, front);
  const auto loss_of = [](auto& first, auto& second, const Example& part) {
    const at::Tensor input = part.data.detach().requires_grad_();
    const at::Tensor score = second->forward(first->forward(input));
    const at::Tensor slope =
        torch::autograd::grad({score.sum()}, {input}, {}, true, /*create_graph=*/true)[0];
    return F::cross_entropy(score, part.target) + slope.square().mean();
  };
  ddp.forward_backward(batch(), [&](auto& replica, const Example& shard) {
    auto first = replica.local(wrapped_front);
    return loss_of(first, replica, shard);
  });
  nn::Linear front_reference(kFeatures, kFeatures);
  copy_state(*front, *front_reference);
  loss_of(front_reference, reference, whole).backward();
  EXPECT_TRUE(same_gradients(*model, *reference, kRounding));
  EXPECT_TRUE(same_gradients(*front, *front_reference, kRounding));
}

TEST(Gradients, AHeadThatOneReplicaUsesIsSummedAndOneThatNoneUsesStaysUndefined) {
  const Job job(layout(3, 3));
  const auto heads = [] {
    return nn::ModuleList(nn::Linear(kFeatures, 1), nn::Linear(kFeatures, 1),
                          nn::Linear(kFeatures, 1));
  };
  DetDDP ddp(job, heads);
  const auto [data, target] = random_examples(6);
  ddp.forward_backward(scatter(job, data, target), [](auto& replica, const Example& shard) {
    return replica->template at<nn::LinearImpl>(replica.rank() == 1 ? 1 : 0)
        .forward(shard.data)
        .mean();
  });
  const std::vector<at::Tensor> parameters = ddp.parameters();
  EXPECT_TRUE(close_to(parameters[2].grad(), data.slice(0, 2, 4).sum(0, true) / 6, kRounding));
  const at::Tensor unused = parameters[4].clone();
  torch::optim::AdamW(parameters).step();
  EXPECT_FALSE(parameters[4].grad().defined());
  EXPECT_TRUE(same_bits(parameters[4], unused));
}

struct Tied : nn::Cloneable<Tied> {
  Tied(bool named, bool is_sparse) : by_name(named), sparse(is_sparse) { Tied::reset(); }

  void reset() override {
    embedding = register_module("embedding",
                                nn::Embedding(nn::EmbeddingOptions(kClasses, 4).sparse(sparse)));
    head = register_module("head", nn::Linear(4, kClasses));
    head->weight =
        by_name ? head->register_parameter("tied", embedding->weight) : embedding->weight;
  }
  at::Tensor forward(const at::Tensor& tokens) { return head(embedding(tokens).tanh()); }

  bool by_name;
  bool sparse;
  nn::Embedding embedding = nullptr;
  nn::Linear head = nullptr;
};

TEST(Gradients, TiedWeightsGetOneGradientAndAreListedOnce) {
  for (const bool by_name : {false, true}) {
    for (const bool sparse : {false, true}) {
      // clone() cannot copy a name that a child did not register itself, so that form runs in turn.
      const Job job(
          layout(3, 2).on_notice([&](const std::string& /*notice*/) { EXPECT_TRUE(by_name); }));
      const auto model = std::make_shared<Tied>(by_name, sparse);
      const auto reference = std::make_shared<Tied>(by_name, sparse);
      copy_state(*model, *reference);
      const Example whole{random_examples(10).target, random_examples(10).target};
      DetDDP ddp(job, model);
      ddp.forward_backward(scatter(job, whole.data, whole.target), kClassify);
      kClassify(reference, whole).backward();
      EXPECT_TRUE(same_gradients(*model, *reference, kRounding));
      EXPECT_EQ(ddp.parameters().size(), 3);
    }
  }
}

TEST(Gradients, AModuleRepeatedInASequentialStaysOne) {
  const Job job(layout(3, 2));
  const auto make = [] {
    const nn::Linear twice(kFeatures, kFeatures);
    return nn::Sequential(twice, nn::Tanh(), twice);
  };
  nn::Sequential model = make();
  nn::Sequential reference = make();
  copy_state(*model, *reference);
  const Example whole = random_examples(10);
  DetDDP(job, model).forward_backward(scatter(job, whole.data, whole.target), kClassify);
  kClassify(reference, whole).backward();
  EXPECT_TRUE(same_gradients(*model, *reference, kRounding));
}

TEST(Gradients, SparseOnesStaySparseWithTheSameBitsOnAnyThreads) {
  const auto gradient = [](std::int64_t threads) {
    const Job job(layout(5, threads));
    nn::Embedding model(nn::EmbeddingOptions(20, kClasses).sparse(true));
    const Example whole{torch::randint(12, {60}, torch::kLong), random_examples(60).target};
    DetDDP(job, model).forward_backward(scatter(job, whole.data, whole.target), kClassify);
    const at::Tensor summed = std::exchange(model->weight.mutable_grad(), {});
    kClassify(model, whole).backward();
    EXPECT_TRUE(summed.is_sparse());
    EXPECT_TRUE(close_to(summed, model->weight.grad(), kRounding));
    return digest(summed);
  };
  EXPECT_EQ(gradient(3), gradient(1));
}

TEST(Gradients, HaveTheirParametersStridesAndMemoryOfTheirOwn) {
  const Job job(layout(3, 2));
  const nn::Conv2d model(2, 4, 3);
  model->weight.set_data(model->weight.to(torch::MemoryFormat::ChannelsLast));
  DetDDP ddp(job, model);
  for (const std::int64_t size : {1, 5}) {
    model.ptr()->zero_grad();
    ddp.forward_backward(
        scatter(job, torch::ones({size}), torch::ones({size})), [](auto& replica, auto& /*shard*/) {
          return torch::cat({replica->bias, replica->weight.flatten()}).square().sum();
        });
    for (const at::Tensor& parameter : ddp.parameters()) {
      EXPECT_EQ(parameter.grad().strides(), parameter.strides());
      EXPECT_EQ(parameter.grad().storage().nbytes(), parameter.nbytes());
      EXPECT_TRUE(close_to(parameter.grad(), 2 * parameter, kRounding));
    }
  }
}

}  // namespace
}  // namespace detddp::test
