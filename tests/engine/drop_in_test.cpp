#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

namespace F = nn::functional;

struct DropIn : testing::Test {
  DropIn() { copy_state(*model, *reference); }

  Job job{layout(5, 2)};
  nn::Sequential model = plain_net();
  nn::Sequential reference = plain_net();
  DetDDP<nn::Sequential> ddp{job, model};
};

TEST_F(DropIn, OutputAndGradientsMatchTheWholeBatch) {
  for (const std::int64_t size : {1, 3, 17}) {
    const at::Tensor input = random_examples(size).data.requires_grad_();
    const at::Tensor twin = input.detach().clone().requires_grad_();
    // A loss that couples the rows, with a term on the weights themselves.
    const auto loss_of = [](const at::Tensor& output, const nn::Sequential& net) {
      return output.mm(output.t()).logsumexp(1).mean() + net->parameters().front().square().sum();
    };
    const at::Tensor output = ddp.forward(input);
    loss_of(output, model).backward();
    loss_of(reference->forward(twin), reference).backward();
    EXPECT_TRUE(close_to(output, reference->forward(twin), 1e-5));
    EXPECT_TRUE(close_to(input.grad(), twin.grad(), 1e-5));
    EXPECT_TRUE(same_gradients(*model, *reference, 1e-5));
  }
}

TEST_F(DropIn, TwoForwardsAndARetainedGraphWork) {
  const at::Tensor first = random_examples(9).data;
  const at::Tensor second = random_examples(9).data;
  const at::Tensor loss = (ddp.forward(first) * ddp.forward(second)).mean();
  loss.backward({}, /*retain_graph=*/true);
  loss.backward();
  (2 * (reference->forward(first) * reference->forward(second)).mean()).backward();
  EXPECT_TRUE(same_gradients(*model, *reference, 1e-5));
}

TEST_F(DropIn, ASecondBackwardThroughAFreedGraphIsRefused) {
  const at::Tensor loss = ddp.forward(random_examples(9).data).sum();
  loss.backward();
  EXPECT_TRUE(refused<c10::Error>([&] { loss.backward(); }, {"a second time"}));
}

// Autograd frees a node only if it succeeds, so it cannot object here.
TEST_F(DropIn, ABackwardThatFailedCannotBeRepeated) {
  DetDDP failing(job, [] {
    return nn::Functional([](const at::Tensor& x) {
      at::Tensor doubled = x + x;
      doubled.register_hook([](const at::Tensor&) { throw std::runtime_error("planted"); });
      return doubled;
    });
  });
  const at::Tensor loss = failing.forward(random_examples(9).data.requires_grad_()).sum();
  EXPECT_TRUE(refused([&] { loss.backward(); }, {"planted"}));
  EXPECT_TRUE(refused([&] { loss.backward(); }, {"earlier backward pass freed", "retain_graph"}));
}

TEST_F(DropIn, SeveralArgumentsAndResultsAreCutAndJoined) {
  struct Pair : nn::Module {
    std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& a, double scale,
                                               const at::Tensor& b) {
      const at::Tensor output = layer(a, b) * scale;
      return {output, output.argmax(1)};
    }
    nn::Bilinear layer = register_module("layer", nn::Bilinear(kFeatures, kFeatures, 4));
  };
  DetDDP pair(job, [] { return std::make_shared<Pair>(); });
  const at::Tensor a = random_examples(8).data;
  const at::Tensor b = random_examples(8).data;
  const auto [output, best] = pair.forward(a, 2.0, b);
  const auto [expected, expected_best] = pair.module()->forward(a, 2.0, b);
  const at::Tensor weight = pair.parameters().front();
  EXPECT_TRUE(same_bits(best, expected_best));
  EXPECT_TRUE(close_to(torch::autograd::grad({output.sin().sum()}, {weight})[0],
                       torch::autograd::grad({expected.sin().sum()}, {weight})[0], 1e-5));
  EXPECT_TRUE(refused([&] { pair.forward(a, 2.0, b.slice(0, 1)); }, {"[8, 6]", "[7, 6]"}));
}

TEST_F(DropIn, TensorsInTuplesVectorsAndOptionalsAreCutAndOthersAreNot) {
  using Parts = std::tuple<std::vector<at::Tensor>, std::optional<at::Tensor>>;
  struct Sum : nn::Module {
    at::Tensor forward(const Parts& parts, const std::map<std::string, at::Tensor>& whole) {
      return std::get<0>(parts).at(0) + std::get<1>(parts).value_or(at::Tensor()) +
             whole.at("rows").sum();
    }
  };
  DetDDP sum(job, [] { return std::make_shared<Sum>(); });
  const at::Tensor rows = torch::arange(7);
  EXPECT_TRUE(same_bits(sum.forward(Parts{std::vector{rows}, rows},
                                    std::map<std::string, at::Tensor>{{"rows", rows}}),
                        (2 * rows) + 21));
}

TEST_F(DropIn, ATimeMajorLayerIsCutAlongItsBatchDimension) {
  DetDDP gru(job, nn::GRU(kFeatures, 4), DetDDPOptions().batch_dim(1));
  const at::Tensor input = torch::randn({3, 7, kFeatures}, torch::requires_grad());
  const auto [output, state] = gru.forward(input);
  const auto [expected, expected_state] = gru.module()->forward(input);
  EXPECT_TRUE(close_to(state, expected_state, 1e-5));
  EXPECT_TRUE(close_to(torch::autograd::grad({output.sin().sum()}, {input})[0],
                       torch::autograd::grad({expected.sin().sum()}, {input})[0], 1e-5));
}

TEST_F(DropIn, WhatItCannotDoIsRefused) {
  const at::Tensor input = random_examples(9).data;
  EXPECT_TRUE(refused([&] { ddp.forward(input.slice(0, 0, 0)); }, {"no argument has rows"}));
  EXPECT_TRUE(refused([&] { ddp.forward(input).sum().backward({}, true, /*create_graph=*/true); },
                      {"second derivative"}));
  EXPECT_TRUE(refused([&] { ddp.accumulate([&] { ddp.forward(input); }); }, {"accumulate"}));
  const at::Tensor stale = ddp.forward(input).sum();
  ddp.parameters().back().detach().add_(1);
  EXPECT_TRUE(refused<c10::Error>([&] { stale.backward(); }, {"inplace"}));
  DetDDP scalar(job, [] { return nn::Functional([](const at::Tensor& x) { return x.sum(); }); });
  EXPECT_TRUE(refused([&] { scalar.forward(input); }, {"joined along dimension 0"}));
}

TEST(DropInLoop, TheStockLoaderAndBackwardGiveTheSameBitsOnAnyThreads) {
  const auto train = [](std::int64_t threads, std::uint64_t seed) {
    const Job job(layout(5, threads, seed));
    DetDDP ddp(job, noisy_net());
    auto loader = torch::data::make_data_loader(
        torch::data::datasets::TensorDataset(random_examples(43).data)
            .map(torch::data::transforms::Stack<torch::data::TensorExample>()),
        DetSampler(job, 43, 16), torch::data::DataLoaderOptions(16).workers(threads - 1));
    torch::optim::Adam optimizer(ddp.parameters(), 1e-2);
    for (int epoch = 0; epoch < 3; ++epoch) {
      for (const auto& batch : *loader) {
        optimizer.zero_grad();
        F::mse_loss(ddp.forward(batch.data), ddp.forward(-batch.data)).backward();
        optimizer.step();
      }
    }
    return digest(*ddp.module(), optimizer);
  };
  EXPECT_EQ(train(2, 1), train(1, 1));
  EXPECT_EQ(train(5, 1), train(1, 1));
  EXPECT_NE(train(1, 2), train(1, 1));
}

}  // namespace
}  // namespace detddp::test
