#include "support/programs.h"
#include "support/reference.h"

namespace detddp::test {
namespace {

nn::LSTM two_layer_lstm() {
  return nn::LSTM(nn::LSTMOptions(2, 2).num_layers(2).batch_first(true));
}

// With 8 samples, every dimension of every shard's result is 2.
void expect_an_lstms_state(const DetDDPOptions& options) {
  Notices notices;
  const Job job(notices.of(layout(4, 2)));
  nn::LSTM plain = twin_from(two_layer_lstm);
  DetDDP ddp(job, two_layer_lstm, DetDDPOptions(options).input_dims({0, 1, 1}));
  for (const std::int64_t rows : {8, 4, 7, 1}) {
    const at::Tensor input = torch::randn({rows, 2, 2});
    const at::Tensor start = torch::randn({2, rows, 2}, torch::requires_grad());
    const auto run = [&](auto& module) {
      const auto [output, state] =
          module.forward(input, std::optional(std::tuple(start, start * 2)));
      const auto& [hidden, cell] = state;
      (output.select(1, 0) * hidden[1] * cell[0]).mean().backward();
      return torch::cat({hidden, std::exchange(start.mutable_grad(), {})});
    };
    EXPECT_TRUE(close_to(run(ddp), run(*plain), 1e-4)) << rows;
    EXPECT_TRUE(same_gradients(*ddp.module(), *plain, 1e-4)) << rows;
  }
  EXPECT_EQ(notices.text, "");
}

TEST(BatchDims, AnLstmsStateIsJoinedAlongItsOwnBatchDimension) {
  expect_an_lstms_state({});
  expect_an_lstms_state(DetDDPOptions().output_dims({0, 1, 1}));
}

TEST(BatchDims, TheGlobalViewGivesEveryProcessThePlainResultsAndGradients) {
  if (!in_processes(3)) {
    return;
  }
  expect_an_lstms_state(DetDDPOptions().global_view(true));
  const Job job(layout(4, 1));
  DetDDP ddp(job, plain_net, DetDDPOptions().global_view(true));
  EXPECT_TRUE(
      refused([&] { ddp.forward(torch::full({4, kFeatures}, static_cast<double>(job.process()))); },
              {"process 1", "whole global batch", "SamplerOptions"}));
}

TEST(BatchDims, AResultWithoutABatchDimensionIsReportedOrRefusedUnlessDeclared) {
  Notices notices;
  const Job job(notices.of(layout(3, 2)));
  const auto sums_with = [&](const DetDDPOptions& options) {
    DetDDP ddp(job, nn::Functional([](const at::Tensor& x) { return x.sum(0); }), options);
    return ddp.forward(torch::ones({6, 4})).size(0);
  };
  EXPECT_TRUE(refused([&] { sums_with(DetDDPOptions().global_view(true)); },
                      {"result 0", "[4] for 2 samples", "output_dims"}));
  EXPECT_EQ(sums_with(DetDDPOptions().global_view(true).output_dims({0})), 12);
  EXPECT_EQ(notices.text, "");
  EXPECT_EQ(sums_with({}), 12);
  EXPECT_TRUE(mentions(notices.text, {"result 0", "not give the module's own result"}));
  EXPECT_TRUE(refused([&] { sums_with(DetDDPOptions().output_dims({0, 0})); },
                      {"output_dims has 2 entries for 1"}));
}

TEST(BatchDims, AFlattenedResultIsJoinedOnlyIfItsOrderIsKept) {
  Notices notices;
  const Job job(notices.of(layout(3, 2)));
  const at::Tensor input = torch::randn({6, 6, 5});
  const auto result_of = [&](at::Tensor (*forward)(const at::Tensor&),
                             const DetDDPOptions& options) {
    return DetDDP(job, nn::Functional(forward), options).forward(input);
  };
  const auto flatten = [](const at::Tensor& x) { return x.reshape({-1, 5}); };
  EXPECT_TRUE(same_bits(result_of(flatten, {}), flatten(input)));
  EXPECT_TRUE(refused([&] { result_of(flatten, DetDDPOptions().batch_dim(1)); },
                      {"12 entries in dimension 0 for 2 samples", "reshape afterwards"}));
  EXPECT_EQ(notices.text, "");
  result_of([](const at::Tensor& x) { return torch::cat({x, -x}); }, {});
  EXPECT_TRUE(mentions(notices.text, {"4 entries", "another order"}));
  EXPECT_TRUE(
      refused([&] { result_of(flatten, DetDDPOptions().input_dims({-1})); }, {"input_dims", "-1"}));
}

TEST(BatchDims, AnArgumentCanGoToEveryReplicaWhole) {
  struct Product : nn::Module {
    static at::Tensor forward(const at::Tensor& table, const at::Tensor& x) { return x.mm(table); }
  };
  const Job job(layout(3, 2));
  DetDDP ddp(
      job, [] { return std::make_shared<Product>(); },
      DetDDPOptions().input_dims({DetDDPOptions::kWhole, 0}));
  const at::Tensor table = torch::randn({6, 6});
  EXPECT_TRUE(close_to(ddp.forward(table, table), table.mm(table), 1e-5));
  EXPECT_TRUE(refused([&] { ddp.forward(table.clone().requires_grad_(), table); },
                      {"every replica whole", "requires a gradient"}));
}

}  // namespace
}  // namespace detddp::test
