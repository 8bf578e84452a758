#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

using Net = Replica<nn::SequentialImpl>;

TEST(ReplicaFailure, NamesTheLowestRankAndLeavesNoTrace) {
  const auto train = [](std::int64_t threads, bool in_backward) {
    const Job job(layout(6, threads));
    DetDDP ddp(job, noisy_net);
    const auto [data, target] = random_examples(18);
    const auto batch = scatter(job, data, target);
    ddp.forward_backward(batch, kClassify);
    try {
      ddp.forward_backward(batch, [&](Net& replica, const Example& shard) {
        const at::Tensor loss = kClassify(replica, shard);
        if (replica.rank() == 2 || replica.rank() == 5) {
          const auto give_up = [](const at::Tensor& /*gradient*/) {
            throw std::domain_error("no luck");
          };
          in_backward ? static_cast<void>(loss.register_hook(give_up)) : give_up(loss);
        }
        return loss;
      });
      ADD_FAILURE();
    } catch (const ReplicaError& error) {
      EXPECT_EQ(error.rank(), 2);
      EXPECT_TRUE(mentions(error.what(), {"replica", "no luck"}));
      EXPECT_THROW(std::rethrow_exception(error.cause()), std::domain_error);
    }
    ddp.forward_backward(batch, kClassify);
    return digest(*ddp.module()) + digest(ddp.parameters().front().grad());
  };

  std::string unbroken;
  {
    const Job job(layout(6, 1));
    DetDDP ddp(job, noisy_net);
    const auto [data, target] = random_examples(18);
    ddp.forward_backward(scatter(job, data, target), kClassify);
    ddp.forward_backward(scatter(job, data, target), kClassify);
    unbroken = digest(*ddp.module()) + digest(ddp.parameters().front().grad());
  }
  for (const std::int64_t threads : {1, 3, 6}) {
    EXPECT_EQ(train(threads, false), unbroken);
    EXPECT_EQ(train(threads, true), unbroken);
  }
}

struct Mistakes : testing::Test {
  testing::AssertionResult refuses(const std::function<at::Tensor(Net&, const Example&)>& loss_of,
                                   Words words) {
    return refused([&] { ddp.forward_backward(scatter(job, whole.data, whole.target), loss_of); },
                   words);
  }

  Job job{layout(3, 2)};
  nn::Sequential model = plain_net();
  DetDDP<nn::Sequential> ddp{job, model};
  Example whole = random_examples(9);
};

TEST_F(Mistakes, ALeafThatIsNotTheReplicasOwnIsRefused) {
  const at::Tensor temperature = torch::ones({1}, torch::requires_grad());
  EXPECT_TRUE(refuses([&](Net& /*replica*/, auto& shard) { return kClassify(model, shard); },
                      {"wrapped module's own", "replica->forward"}));
  EXPECT_TRUE(
      refuses([&](Net& replica, auto& shard) { return kClassify(replica, shard) * temperature; },
              {"not the replica's own", "replica.local"}));
  EXPECT_FALSE(temperature.grad().defined());
  EXPECT_FALSE(model->parameters().front().grad().defined());
}

TEST_F(Mistakes, ABadCallbackIsRefused) {
  EXPECT_TRUE(refuses([](Net& replica, auto& shard) { return replica->forward(shard.data); },
                      {"[3, 3]", "one floating-point number"}));
  EXPECT_TRUE(
      refuses([](Net& /*replica*/, auto& /*shard*/) { return at::Tensor(); }, {"undefined"}));
  EXPECT_TRUE(refuses([](Net& replica, auto& shard) { return kClassify(replica, shard).detach(); },
                      {"no trainable parameter"}));
  EXPECT_TRUE(refuses([&](Net& /*replica*/, auto& shard) { return ddp.forward(shard.data); },
                      {"while replicas run"}));
  EXPECT_TRUE(refuses(
      [](Net& replica, auto& shard) {
        at::Tensor loss = kClassify(replica, shard);
        loss.backward();
        return loss;
      },
      {"called backward() itself"}));
  EXPECT_TRUE(refuses(
      [](Net& replica, auto& shard) {
        replica.record("ragged", torch::ones({replica.rank()}));
        return kClassify(replica, shard);
      },
      {"ragged", "one shape"}));
  EXPECT_TRUE(refused([&] { ddp.forward_backward(Batch<Example>(), kClassify); },
                      {"not made for this Job"}));
  EXPECT_EQ(ddp.steps(), 0);
}

TEST_F(Mistakes, AForwardThatWritesToParametersIsRefused) {
  EXPECT_TRUE(refuses(
      [](Net& replica, auto& shard) {
        if (replica.rank() == 2) {
          replica->parameters().back().detach().clamp_(-9, 9);
        }
        return kClassify(replica, shard);
      },
      {"wrote to the parameter \"2.bias\""}));
  EXPECT_TRUE(refused([&] { DetDDP(job, nn::Embedding(nn::EmbeddingOptions(3, 3).max_norm(1))); },
                      {"max_norm"}));
}

TEST_F(Mistakes, AModuleThatChangesShapeAfterWrappingIsRefused) {
  model->push_back(nn::Linear(kClasses, kClasses));
  EXPECT_TRUE(refuses(kClassify, {"after wrapping"}));
}

TEST_F(Mistakes, EvaluatingTheWrappedModuleInsideACallbackIsRefused) {
  DetDDP noisy(job, noisy_net);
  EXPECT_TRUE(refused(
      [&] {
        noisy.evaluate(
            scatter(job, whole.data.slice(0, 0, 1), whole.target.slice(0, 0, 1)),
            [&](auto& /*replica*/, auto& shard) { noisy.module()->forward(shard.data); });
      },
      {"wrapped module's own buffers"}));
}

TEST_F(Mistakes, AFactoryThatBuildsAnotherModelIsRefused) {
  const auto wrap = [&](const std::function<nn::Sequential()>& make) {
    return [=, this] { DetDDP(job, model, make); };
  };
  const auto net = [](const nn::Linear& last) {
    return nn::Sequential(nn::Linear(kFeatures, 40), nn::Tanh(), last);
  };
  EXPECT_TRUE(refused(wrap([&] { return model; }), {"shares"}));
  const nn::Linear spare(40, kClasses);
  EXPECT_TRUE(refused(wrap([&] { return net(spare); }), {"the same \"2\" twice", "new parts"}));
  EXPECT_TRUE(refused(wrap([] { return nullptr; }), {"empty"}));
  EXPECT_TRUE(refused(wrap([&] { return net(nn::Linear(40, 9)); }), {"\"2.weight\"", "[9, 40]"}));
  EXPECT_TRUE(
      refused(wrap([&] { return net(nn::Linear(nn::LinearOptions(40, kClasses).bias(false))); }),
              {"no parameter \"2.bias\""}));
  EXPECT_TRUE(refused(wrap([] { return nn::Sequential(nn::Linear(kFeatures, 40), nn::ReLU()); }),
                      {"ReLU", "Tanh"}));
}

TEST_F(Mistakes, AOneSampleShardInBatchNormPointsToTheTailOptions) {
  DetDDP norm(job, nn::BatchNorm1d(kFeatures));
  EXPECT_TRUE(refused([&] { norm.forward(random_examples(4).data); }, {"replica 1", "Tail::Drop"}));
}

}  // namespace
}  // namespace detddp::test
