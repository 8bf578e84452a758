#include "support/checks.h"
#include "support/models.h"
#include "support/programs.h"

namespace detddp::test {
namespace {

struct Labels : torch::data::Dataset<Labels> {
  Example get(std::size_t index) override {
    return {torch::randn({kFeatures}), torch::tensor(static_cast<std::int64_t>(index))};
  }
  std::optional<std::size_t> size() const override { return 6; }
};

SamplerOptions weighted() { return SamplerOptions().weights(torch::tensor({1, 0, 3, 0, 2, 4})); }

auto loader_of(const Job& job, const SamplerOptions& options, std::int64_t workers = 0) {
  return make_data_loader(Labels().map(torch::data::transforms::Stack<>()),
                          DetSampler(job, 6, 7, options),
                          LoaderOptions().workers(workers).name("labels"));
}

TEST(Selection, ASubsetIsVisitedOnceInANewOrderEachEpoch) {
  const Job job(layout(3, 1));
  const at::Tensor subset = torch::randperm(10000).narrow(0, 0, 5000);
  const DetSampler sampler(job, 10000, 5000, SamplerOptions().subset(subset));
  EXPECT_EQ(sampler.samples(), 5000);
  std::vector<std::size_t> visited = sampler.indices(0, 0);
  EXPECT_NE(sampler.indices(1, 0), visited);
  EXPECT_TRUE(std::ranges::equal(
      DetSampler(job, 10000, 99, SamplerOptions().subset(subset).samples(10)).indices(0, 0),
      std::span(visited).first(10)));
  std::ranges::sort(visited);
  const at::Tensor sorted = std::get<0>(subset.sort());
  EXPECT_TRUE(std::equal(visited.begin(), visited.end(), sorted.const_data_ptr<std::int64_t>()));
  EXPECT_EQ(DetSampler(job, 9, 9, SamplerOptions().subset(torch::tensor({7, 2, 7})).shuffle(false))
                .indices(0, 0),
            (std::vector<std::size_t>{7, 2, 7}));
}

TEST(Selection, WeightsSetTheFrequenciesAlsoWithinASubset) {
  constexpr std::int64_t kDraws = 100000;
  const Job job(layout(3, 1));
  for (const auto& [options, shares] :
       {std::pair(weighted(), std::array{0.1, 0.0, 0.3, 0.0, 0.2, 0.4}),
        {weighted().subset(torch::tensor({5, 1, 0})), {0.2, 0, 0, 0, 0, 0.8}}}) {
    const auto indices =
        DetSampler(job, 6, kDraws, SamplerOptions(options).samples(kDraws)).indices(0, 0);
    for (std::size_t index = 0; index < shares.size(); ++index) {
      const double mean = shares[index] * kDraws;
      EXPECT_NEAR(static_cast<double>(std::ranges::count(indices, index)), mean,
                  4 * std::sqrt(mean))
          << index;
    }
  }
}

TEST(Selection, AWeightedPickFollowsTheStatedRule) {
  const Job job(layout(3, 1, 7));
  const DetSampler sampler(job, 6, 50, weighted().samples(50));
  // Each of these integers takes half a block, and a pick takes a block's first half.
  const RandomScope scope(StreamKey{7, 0, lane("order"), 3});
  const at::Tensor tenths = torch::randint(10, {50, 2}, at::kLong).select(1, 0);
  const at::Tensor expected = torch::tensor({0, 2, 2, 2, 4, 4, 5, 5, 5, 5}).index({tenths});
  const std::vector<std::size_t> indices = sampler.indices(3, 0);
  EXPECT_TRUE(std::equal(indices.begin(), indices.end(), expected.const_data_ptr<std::int64_t>()));
}

TEST(Selection, LoadsTheSameBitsWithAnyWorkersAndIsPartOfACheckpointsRecipe) {
  const auto digest_of = [](std::uint64_t seed, std::int64_t workers) {
    const Job job(layout(3, 2, seed));
    auto loader = loader_of(job, weighted().samples(30), workers);
    std::vector<at::Tensor> all;
    for (auto& batch : loader.epoch(1)) {
      for (const Example& shard : batch.shards) {
        all.insert(all.end(), {shard.data, shard.target});
      }
    }
    return digest(all);
  };
  EXPECT_EQ(digest_of(1, 1), digest_of(1, 0));
  EXPECT_EQ(digest_of(1, 4), digest_of(1, 0));
  EXPECT_NE(digest_of(2, 0), digest_of(1, 0));

  const ScratchFolder folder;
  const Job job(layout(3, 2));
  const auto resume = [&](const SamplerOptions& options) {
    auto loader = loader_of(job, options);
    Checkpoint checkpoint(job);
    if (!checkpoint.add(loader).resume(folder.path() / "run")) {
      checkpoint.save(folder.path() / "run");
    }
  };
  resume(weighted());
  resume(weighted());
  EXPECT_TRUE(refused([&] { resume(SamplerOptions().weights(torch::ones({6}))); }, {"weights"}));
  EXPECT_TRUE(refused([&] { resume({}); }, {"weights"}));
}

TEST(Selection, BadOnesAreRefused) {
  const Job job(layout(3, 1));
  const auto make = [&](const SamplerOptions& options) {
    return [&job, options] { DetSampler(job, 6, 2, options); };
  };
  EXPECT_TRUE(refused(make(SamplerOptions().subset(torch::tensor({0, 6}))), {"subset", "6"}));
  EXPECT_TRUE(refused(make(SamplerOptions().subset(torch::ones({6}, at::kBool))), {"nonzero"}));
  EXPECT_TRUE(refused(make(SamplerOptions().weights(torch::ones({2}))), {"6 real numbers"}));
  EXPECT_TRUE(refused(make(SamplerOptions().weights(torch::zeros({6}))), {"every weight is 0"}));
  EXPECT_TRUE(refused(make(SamplerOptions().weights(torch::ones({6}) * NAN)), {"sample 0"}));
  EXPECT_TRUE(refused(make(SamplerOptions().samples(7)), {"samples in an epoch"}));
  EXPECT_TRUE(refused(make(weighted().shuffle(false)), {"leave shuffle on"}));
  auto loader = loader_of(job, weighted());
  EXPECT_TRUE(
      refused([&] { DetDDP(job, plain_net).evaluate(loader.epoch(0), [](auto&, auto&) {}); },
              {"no weights"}));
}

}  // namespace
}  // namespace detddp::test
