#include <set>

#include "support/checks.h"
#include "support/models.h"
#include "support/serial_tree.h"

namespace detddp::test {
namespace {

constexpr std::array kPolicies = {BatchNormPolicy::Average, BatchNormPolicy::Broadcast,
                                  BatchNormPolicy::Sync};

TEST(Determinism, EveryLayoutOfARecipeGivesTheSameBitsAndEveryRecipeItsOwn) {
  std::set<std::string> digests;
  for (const BatchNormPolicy policy : kPolicies) {
    for (const std::int64_t replicas : {3, 7, 8}) {
      const auto train = [&](std::int64_t threads, std::int64_t workers, std::int64_t bucket,
                             std::uint64_t seed = 1) {
        return train_noisy_net(
            Job(layout(replicas, threads, seed).batchnorm(policy).bucket_bytes(bucket)), workers);
      };
      const std::string expected = train(1, 0, 1 << 20);
      EXPECT_EQ(train(2, 1, 1024), expected);
      EXPECT_EQ(train(3, 4, 3000), expected);
      EXPECT_EQ(train(8, 2, INT64_MAX), expected);
      digests.insert({expected, train(1, 0, 1 << 20, 2)});
    }
  }
  EXPECT_EQ(digests.size(), 18);
}

TEST(Determinism, GradientsAreTheSerialTreeOfTheShardsGradients) {
  constexpr std::int64_t kReplicas = 7;
  const Job job(layout(kReplicas, 3).bucket_bytes(1024));
  DetDDP ddp(job, plain_net);
  nn::Sequential model = ddp.module();
  const auto [data, target] = random_examples(23);
  const auto batch = scatter(job, data, target);
  ddp.forward_backward(batch, kClassify);

  const at::Tensor weight = ddp.parameters().front();
  std::vector<at::Tensor> terms;
  for (const Example& shard : batch.shards) {
    const at::Tensor share = torch::tensor(static_cast<double>(shard.data.size(0)) / 23);
    terms.push_back(torch::autograd::grad({kClassify(model, shard)}, {weight}, {share}).front());
  }
  EXPECT_TRUE(same_bits(weight.grad(), serial_tree(terms)));
  std::ranges::reverse(terms);
  EXPECT_FALSE(same_bits(weight.grad(), serial_tree(terms)));
}

TEST(Determinism, MasksDifferByReplicaStepAndModel) {
  const Job job(layout(4, 4));
  DetDDP first(job, [] { return nn::Dropout(0.5); });
  DetDDP second(job, [] { return nn::Dropout(0.5); });
  const at::Tensor ones = torch::ones({4, 100});
  std::set<std::string> masks;
  for (const at::Tensor& output :
       {first.forward(ones), first.forward(ones), second.forward(ones)}) {
    for (const at::Tensor& row : output.unbind()) {
      masks.insert(digest(row));
    }
  }
  EXPECT_EQ(masks.size(), 12);
}

TEST(Determinism, EvaluationBetweenStepsLeavesTrainingAlone) {
  const auto train = [](bool evaluates) {
    const Job job(layout(3, 2));
    DetDDP ddp(job, noisy_net);
    torch::optim::SGD optimizer(ddp.parameters(), 0.1);
    for (int step = 0; step < 3; ++step) {
      const auto [data, target] = random_examples(12);
      const auto batch = scatter(job, data, target);
      optimizer.zero_grad();
      ddp.forward_backward(batch, kClassify);
      optimizer.step();
      if (evaluates) {
        ddp.evaluate(batch, [](auto& replica, auto& shard) {
          replica->forward(torch::randn_like(shard.data));
        });
        const torch::NoGradGuard no_grad;
        ddp.eval();
        ddp.forward(data);
        ddp.train();
      }
    }
    return digest(*ddp.module());
  };
  EXPECT_EQ(train(true), train(false));
}

TEST(Determinism, CopiesAreMadeOnceAndConsumeNoStream) {
  std::set<std::uint64_t> next_values;
  for (const std::int64_t threads : {1, 5}) {
    const Job job(layout(5, threads));
    std::int64_t built = 0;
    DetDDP ddp(job, [&] {
      ++built;
      return plain_net();
    });
    const DetDDP cloned(job, plain_net());
    next_values.insert(current_generator()());
    for (int step = 0; step < 100; ++step) {
      const auto [data, target] = random_examples(5);
      ddp.forward_backward(scatter(job, data, target), kClassify);
    }
    EXPECT_EQ(built, threads + 1);
    EXPECT_EQ(ddp.steps(), 100);
  }
  EXPECT_EQ(next_values.size(), 1);
}

TEST(Determinism, AttentionAndRecurrentDropoutRepeatOnAnyThreads) {
  struct Sequences : nn::Module {
    at::Tensor forward(const at::Tensor& input) {
      return std::get<0>(lstm(attention(input.unsqueeze(0).repeat({3, 1, 1})))).mean(0);
    }
    nn::TransformerEncoderLayer attention = register_module(
        "attention", nn::TransformerEncoderLayer(
                         nn::TransformerEncoderLayerOptions(kFeatures, 2).dim_feedforward(8)));
    nn::LSTM lstm = register_module(
        "lstm", nn::LSTM(nn::LSTMOptions(kFeatures, kClasses).num_layers(2).dropout(0.5)));
  };
  const auto train = [](std::int64_t threads, std::uint64_t seed) {
    const Job job(layout(4, threads, seed));
    DetDDP ddp(job, [] { return std::make_shared<Sequences>(); });
    torch::optim::AdamW optimizer(ddp.parameters());
    for (int step = 0; step < 5; ++step) {
      const auto [data, target] = random_examples(10);
      optimizer.zero_grad();
      ddp.forward_backward(scatter(job, data, target), kClassify);
      optimizer.step();
    }
    return digest(*ddp.module(), optimizer);
  };
  EXPECT_EQ(train(4, 1), train(1, 1));
  EXPECT_NE(train(4, 1), train(4, 2));
}

TEST(Determinism, CloneFactoryAndNoCopiesAtAllGiveTheSameBits) {
  std::vector<std::string> notices;
  const auto train = [&](const auto& wrap) {
    const Job job(
        layout(5, 3).on_notice([&](const std::string& notice) { notices.push_back(notice); }));
    auto ddp = wrap(job);
    torch::optim::SGD optimizer(ddp.parameters(), 0.1);
    for (int step = 0; step < 4; ++step) {
      const auto [data, target] = random_examples(17);
      ddp.forward_backward(scatter(job, data, target), kClassify);
      nn::functional::cross_entropy(ddp.forward(data), target).backward();
      ddp.evaluate(scatter(job, data, target),
                   [](auto& replica, auto& shard) { kClassify(replica, shard); });
      optimizer.step();
      optimizer.zero_grad();
    }
    return digest(ddp.parameters()) + digest(ddp.module()->buffers());
  };
  const auto custom = [] {
    return std::make_shared<Custom>(
        noisy_net(), [](Custom& self, const at::Tensor& x) { return self.parts->forward(x); });
  };
  const std::string expected = train([](const Job& job) { return DetDDP(job, noisy_net()); });
  EXPECT_EQ(train([&](const Job& job) { return DetDDP(job, custom); }), expected);
  EXPECT_EQ(train([&](const Job& job) { return DetDDP(job, custom(), custom); }), expected);
  EXPECT_TRUE(notices.empty());
  EXPECT_EQ(train([&](const Job& job) { return DetDDP(job, custom()); }), expected);
  ASSERT_EQ(notices.size(), 1);
  EXPECT_TRUE(mentions(notices[0], {"in turn", "factory"}));
}

}  // namespace
}  // namespace detddp::test
