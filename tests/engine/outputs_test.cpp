// Per-sample outputs, and the forms that people write first.

#include "support/programs.h"
#include "support/reference.h"

namespace detddp::test {
namespace {

struct Numbered : torch::data::Dataset<Numbered> {
  Example get(std::size_t index) override {
    const auto number = static_cast<std::int64_t>(index);
    return {(torch::arange(kFeatures) * number).sin(), torch::tensor(number)};
  }
  std::optional<std::size_t> size() const override { return 23; }
};

TEST(Outputs, ComeInBatchOrderInEveryProcess) {
  in_processes(3);
  const Job job(layout(5, 2));
  DetDDP ddp(job, plain_net);
  auto data = Numbered().map(torch::data::transforms::Stack<>());
  const DetSampler sampler(job, data.size(), 10);
  auto loader = make_data_loader(data, sampler);
  std::vector<std::size_t> order;
  for (std::int64_t batch = 0; batch < 3; ++batch) {
    std::ranges::copy(sampler.indices(0, batch), std::back_inserter(order));
  }
  const Example all = data.get_batch(order);

  const Metrics evaluated = ddp.evaluate(loader.epoch(0), [](auto& replica, auto& shard) {
    return std::tuple(shard.target, replica->forward(shard.data));
  });
  ASSERT_EQ(evaluated.outputs.size(), 2);
  EXPECT_TRUE(same_bits(evaluated.outputs[0], all.target));
  EXPECT_TRUE(close_to(evaluated.outputs[1], ddp.module()->forward(all.data).detach(), 1e-5));

  const at::Tensor loss = ddp.accumulate([&] {
    for (auto& batch : loader.epoch(0)) {
      ddp.forward_backward(batch, [](auto& replica, auto& shard) {
        const at::Tensor each = replica->forward(shard.data).square().sum(1);
        return std::pair(each.mean(), each);
      });
    }
  });
  const at::Tensor expected = evaluated.outputs[1].square().sum(1);
  EXPECT_TRUE(close_to(ddp.metrics().outputs.at(0), expected, 1e-5));
  EXPECT_TRUE(close_to(loss, expected.mean(), 1e-5));
}

TEST(Outputs, ThatAreNotOneRowForEachSampleAreRefused) {
  const Job job(layout(3, 2));
  DetDDP ddp(job, plain_net);
  const auto refuses = [&](const auto& measure, Words words) {
    return refused([&] { ddp.evaluate(random_examples(7), measure); }, words);
  };
  EXPECT_TRUE(refuses([](auto&, auto& shard) { return shard.data.sum(); },
                      {"a row for each", "replica.record"}));
  EXPECT_TRUE(refuses([](auto&, auto& shard) { return shard.data.mm(shard.data.t()); },
                      {"cannot be joined", "pad"}));
  EXPECT_TRUE(
      refuses([](auto& replica, auto& shard) { return std::vector(replica.rank(), shard.data); },
              {"different numbers of outputs"}));
}

struct PlainClass : nn::Module {
  at::Tensor forward(const at::Tensor& input) { return layer(input); }
  nn::Linear layer = register_module("layer", nn::Linear(kFeatures, kFeatures));
};

TEST(FirstForms, AFactoryMayReturnAPlainClassOrAUniquePointer) {
  Notices notices;
  const Job job(notices.of(layout(3, 3)));
  DetDDP by_value(job, [] { return PlainClass(); });
  DetDDP unique(job, [] { return std::make_unique<PlainClass>(); });
  const auto plain = std::make_shared<PlainClass>();
  copy_state(*by_value.module(), *plain);
  EXPECT_TRUE(trains_like(job, by_value, plain));
  copy_state(*unique.module(), *plain);
  EXPECT_TRUE(trains_like(job, unique, plain));
  EXPECT_EQ(notices.text, "");
}

TEST(FirstForms, ScatterTakesSeveralTensorsAndACountIsATensorOrASize) {
  const Job job(layout(3, 2));
  DetDDP ddp(job, plain_net);
  const auto [data, target] = random_examples(8);
  const at::Tensor mask = torch::arange(8) % 3 != 0;
  const auto masked = [](auto& model, const at::Tensor& x, const at::Tensor& y,
                         const at::Tensor& keep) {
    return (nn::functional::cross_entropy(
                model->forward(x), y,
                nn::functional::CrossEntropyFuncOptions().reduction(torch::kNone)) *
            keep)
        .sum();
  };
  auto whole = ddp.module();
  const at::Tensor expected = masked(whole, data, target, mask).detach() / mask.sum();
  EXPECT_TRUE(close_to(ddp.forward_backward(scatter(job, data, target, mask),
                                            [&](auto& replica, auto& shard) {
                                              const auto& [x, y, keep] = shard;
                                              replica.record("rows", std::size_t(x.size(0)));
                                              return Loss::sum(masked(replica, x, y, keep),
                                                               keep.sum());
                                            }),
                       expected, 1e-6));
  EXPECT_EQ(ddp.metrics().mean("rows"), 1);
  EXPECT_TRUE(
      close_to(ddp.forward_backward(scatter(job, {data, target, mask}),
                                    [&](auto& replica, auto& shard) {
                                      return std::tuple(
                                          Loss::sum(masked(replica, shard[0], shard[1], shard[2]),
                                                    std::size_t(shard[2].nonzero().size(0))),
                                          shard[1]);
                                    }),
               expected, 1e-6));
  EXPECT_TRUE(same_bits(ddp.metrics().outputs.at(0), target));
  EXPECT_TRUE(same_bits(scatter(job, data).shard(2), data.slice(0, 6)));
  EXPECT_TRUE(
      refused([&] { scatter(job, data, target, mask.slice(0, 1)); }, {"8 rows", "tensor 2 has 7"}));
}

TEST(FirstForms, AStockLoadersBatchIsTheGlobalOneAndASliceIsRefused) {
  in_processes(2);
  const Job job(layout(4, 2));
  DetDDP ddp(job, [] { return PlainClass(); });
  const auto loader_of = [&](bool global_view) {
    return torch::data::make_data_loader(
        Numbered().map(torch::data::transforms::Stack<>()),
        DetSampler(job, 23, 8, SamplerOptions().global_view(global_view).shuffle(false)), 8);
  };
  const auto loader = loader_of(true);
  for (auto& batch : *loader) {
    EXPECT_TRUE(
        same_bits(ddp.forward_backward(batch, kReconstruct),
                  ddp.forward_backward(scatter(job, batch.data, batch.target), kReconstruct)));
  }
  EXPECT_TRUE(same_bits(
      ddp.evaluate(*loader, [](auto&, auto& shard) { return shard.target; }).outputs.at(0),
      torch::arange(23)));
  if (job.processes() > 1) {
    const auto sliced = loader_of(false);
    EXPECT_TRUE(
        refused([&] { scatter(job, *sliced->begin()); }, {"the global batch", "global_view"}));
  }
}

}  // namespace
}  // namespace detddp::test
