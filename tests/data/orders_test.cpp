// Orders by name, by blocks, by length, and by weight without replacement.

#include <numeric>
#include <random>

#include "support/programs.h"
#include "support/reference.h"

namespace detddp::test {
namespace {

using Order = std::vector<std::size_t>;

Order order_of(const DetSampler& sampler, std::int64_t epoch) {
  Order all;
  for (std::int64_t batch = 0; batch < sampler.batches(); ++batch) {
    std::ranges::copy(sampler.indices(epoch, batch), std::back_inserter(all));
  }
  return all;
}

bool visits_each_once(Order order, std::size_t size) {
  std::ranges::sort(order);
  return std::ranges::equal(order, std::views::iota(std::size_t{0}, size));
}

at::Tensor lengths_of(const at::Tensor& lengths, const Order& batch) {
  return lengths.index_select(0,
                              torch::tensor(std::vector<std::int64_t>(batch.begin(), batch.end())));
}

TEST(Orders, ANameKeysTheOrderAndTwoUnnamedOfOneSizeAreReported) {
  Notices notices;
  const Job job(notices.of(layout(3, 1)));
  const auto named = [&](const char* name) {
    return DetSampler(job, 50, 8, SamplerOptions().name(name));
  };
  const DetSampler unnamed(job, 50, 8);
  const DetSampler labelled = named("labelled");
  const DetSampler larger(job, 51, 8);
  const DetSampler in_order(job, 50, 8, SamplerOptions().shuffle(false));
  EXPECT_EQ(order_of(labelled, 0), order_of(named("labelled"), 0));
  EXPECT_NE(order_of(labelled, 0), order_of(named("unlabelled"), 0));
  EXPECT_NE(order_of(labelled, 0), order_of(unnamed, 0));
  EXPECT_EQ(notices.text, "");
  EXPECT_EQ(order_of(DetSampler(job, 50, 10), 0), order_of(unnamed, 0));
  EXPECT_TRUE(mentions(notices.text, {"two samplers of 50", "SamplerOptions::name"}));
}

TEST(Orders, BlocksAreVisitedAFewAtATime) {
  const Job job(layout(3, 1));
  std::mt19937 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<std::int64_t> sizes(6 + (random() % 10));
    std::vector<std::size_t> block_of;
    for (std::size_t block = 0; block < sizes.size(); ++block) {
      sizes[block] = trial == 0   ? 5000
                     : block == 2 ? 0
                                  : 2 + static_cast<std::int64_t>(random() % 30);
      block_of.insert(block_of.end(), sizes[block], block);
    }
    const std::int64_t buffer = (trial + 1) % 4;
    const DetSampler sampler(job, block_of.size(), trial == 0 ? 4000 : 7,
                             SamplerOptions().blocks(torch::tensor(sizes)).buffer_blocks(buffer));
    const Order order = order_of(sampler, trial);
    ASSERT_TRUE(visits_each_once(order, block_of.size()));
    EXPECT_NE(order, order_of(sampler, trial + 1));

    std::map<std::size_t, std::int64_t> open;
    std::size_t most_open = 0;
    bool is_sequential = true;
    for (std::size_t place = 0; place < order.size(); ++place) {
      const std::size_t block = block_of[order[place]];
      is_sequential &= open[block] == 0 || order[place] == order[place - 1] + 1;
      most_open = std::max(most_open, open.size());
      if (++open[block] == sizes[block]) {
        open.erase(block);
      }
    }
    EXPECT_EQ(most_open, std::max<std::int64_t>(buffer, 1)) << trial;
    EXPECT_EQ(is_sequential, buffer == 0) << trial;
  }
  EXPECT_EQ(order_of(DetSampler(job, 10, 4, SamplerOptions().block_size(4)), 1),
            order_of(DetSampler(job, 10, 4, SamplerOptions().blocks(torch::tensor({4, 4, 2}))), 1));
}

TEST(Orders, BucketsPadLessAndKeepEachTailsRule) {
  const Job job(layout(3, 1));
  const at::Tensor lengths = torch::randint(1, 200, {1003}, torch::kLong);
  const auto padded = [&](const DetSampler& sampler) {
    std::int64_t tokens = 0;
    for (std::int64_t batch = 0; batch < sampler.batches(); ++batch) {
      const Order indices = sampler.indices(0, batch);
      tokens += lengths_of(lengths, indices).max().item<std::int64_t>() * std::ssize(indices);
    }
    return static_cast<double>(tokens) / lengths.sum().item<double>();
  };
  const auto options = SamplerOptions().lengths(lengths).pool_batches(20).name("text");
  const DetSampler bucketed(job, 1003, 10, options);
  EXPECT_TRUE(visits_each_once(order_of(bucketed, 0), 1003));
  EXPECT_NE(order_of(bucketed, 0), order_of(bucketed, 1));
  EXPECT_LT(padded(bucketed), 1.08);
  EXPECT_GT(padded(DetSampler(job, 1003, 10)), 1.7);

  // They are the samples that the same sampler has without lengths.
  for (const Tail tail : {Tail::Drop, Tail::Pad}) {
    const Order sorted = order_of(DetSampler(job, 1003, 10, SamplerOptions(options).tail(tail)), 2);
    const Order plain =
        order_of(DetSampler(job, 1003, 10, SamplerOptions().name("text").tail(tail)), 2);
    EXPECT_TRUE(std::ranges::is_permutation(sorted, plain));
  }
}

TEST(Orders, ATokenBudgetIsKeptAndNearlyFilled) {
  const Job job(layout(3, 1));
  const at::Tensor lengths = torch::randint(0, 60, {900}, torch::kInt);
  const DetSampler sampler(job, 900, 40, SamplerOptions().lengths(lengths).max_tokens(300));
  for (const std::int64_t epoch : {0, 1}) {
    EXPECT_TRUE(visits_each_once(order_of(sampler, epoch), 900));
    for (std::int64_t batch = 0; batch < sampler.batches(); ++batch) {
      const Order indices = sampler.indices(epoch, batch);
      EXPECT_LE(indices.size(), 40);
      EXPECT_LE(lengths_of(lengths, indices).max().item<std::int64_t>() * std::ssize(indices), 300);
    }
  }
  EXPECT_LT(sampler.batches(), lengths.sum().item<double>() / 300 * 1.2);
  EXPECT_NE(sampler.indices(0, 0), sampler.indices(1, 0));
}

TEST(Orders, WithoutReplacementEachDrawIsInProportionToWhatIsLeft) {
  const Job job(layout(3, 1));
  const std::vector<double> weights = {1, 0, 2, 5};
  const DetSampler sampler(job, 4, 3,
                           SamplerOptions().weights(torch::tensor(weights)).replacement(false));
  ASSERT_EQ(sampler.samples(), 3);
  constexpr int kEpochs = 20000;
  std::map<Order, int> counts;
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    ++counts[sampler.indices(epoch, 0)];
  }
  ASSERT_EQ(counts.size(), 6);
  for (const auto& [order, count] : counts) {
    const double expected =
        kEpochs * weights[order[0]] / 8 * weights[order[1]] / (8 - weights[order[0]]);
    EXPECT_NEAR(count, expected, 4 * std::sqrt(expected));
  }
}

TEST(Orders, SettingsThatCannotHoldAreRefused) {
  const Job job(layout(3, 1));
  const auto refuses = [&](const SamplerOptions& options, Words words) {
    return refused([&] { DetSampler(job, 4, 2, options); }, words);
  };
  const at::Tensor numbers = torch::tensor({1, 0, 9, 2});
  EXPECT_TRUE(refuses(SamplerOptions().blocks(torch::tensor({3, 3})), {"do not add up to the 4"}));
  EXPECT_TRUE(refuses(SamplerOptions().block_size(0), {"block_size"}));
  EXPECT_TRUE(refuses(SamplerOptions().block_size(2).weights(numbers), {"weights or blocks"}));
  EXPECT_TRUE(refuses(SamplerOptions().lengths(torch::ones({4})), {"vector of integers"}));
  EXPECT_TRUE(refuses(SamplerOptions().lengths(numbers.slice(0, 1)), {"3 lengths", "4 samples"}));
  EXPECT_TRUE(
      refuses(SamplerOptions().lengths(numbers).max_tokens(8), {"sample 2 has the length 9"}));
  EXPECT_TRUE(refuses(SamplerOptions().max_tokens(8), {"give it lengths"}));
  EXPECT_TRUE(refuses(SamplerOptions().weights(numbers).replacement(false).samples(4),
                      {"between 1 and 3"}));
}

// These orders are stored formats. The values come from a separate implementation of
// docs/formats.md.
TEST(Orders, AreTheKnownOnes) {
  const Job job(layout(3, 1, /*seed=*/7));
  const at::Tensor numbers = torch::tensor({3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5});
  std::string orders;
  for (SamplerOptions options : {SamplerOptions(), SamplerOptions().block_size(3).buffer_blocks(2),
                                 SamplerOptions().weights(numbers).replacement(false),
                                 SamplerOptions().lengths(numbers).pool_batches(2),
                                 SamplerOptions().lengths(numbers).max_tokens(10)}) {
    orders += c10::Join(" ", order_of(DetSampler(job, 11, 3, options.name("a")), 1)) + "\n";
  }
  EXPECT_EQ(orders,
            "0 10 6 9 8 4 5 3 7 2 1\n"
            "1 5 0 4 3 2 6 10 9 8 7\n"
            "5 7 4 8 2 9 6 1 0 3 10\n"
            "10 8 4 6 0 9 3 1 2 7 5\n"
            "7 8 4 2 10 3 1 6 0 9 5\n");
}

TEST(Orders, ABatchThatLeavesAProcessNoShardMayComeInMidEpoch) {
  struct Indices : torch::data::Dataset<Indices> {
    Example get(std::size_t index) override {
      return {torch::ones({1}), torch::tensor(static_cast<std::int64_t>(index))};
    }
    std::optional<std::size_t> size() const override { return 40; }
  };
  if (in_processes(3, {{"DETDDP_TIMEOUT", "30"}})) {
    const Job job(layout(3, 1));
    DetDDP ddp(job, plain_net);
    const DetSampler sampler(job, 40, 8,
                             SamplerOptions().lengths(torch::arange(40)).max_tokens(60));
    auto loader = make_data_loader(Indices().map(torch::data::transforms::Stack<>()), sampler,
                                   LoaderOptions().workers(2));
    const Metrics seen =
        ddp.evaluate(loader.epoch(0), [](auto& /*replica*/, auto& shard) { return shard.target; });
    EXPECT_TRUE(same_bits(seen.outputs.at(0), lengths_of(torch::arange(40), order_of(sampler, 0))));
  }
}

}  // namespace
}  // namespace detddp::test
