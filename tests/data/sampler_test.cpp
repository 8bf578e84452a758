#include <numeric>
#include <random>
#include <set>
#include <sstream>

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

using Indices = std::vector<std::size_t>;

Indices whole_epoch(const DetSampler& sampler, std::int64_t epoch) {
  Indices all;
  for (std::int64_t batch = 0; batch < sampler.batches(); ++batch) {
    std::ranges::copy(sampler.indices(epoch, batch), std::back_inserter(all));
  }
  return all;
}

struct Numbers : torch::data::Dataset<Numbers, std::size_t> {
  std::size_t get(std::size_t index) override { return index; }
  std::optional<std::size_t> size() const override { return 50; }
};

template <typename Loader>
Indices drain(Loader& loader) {
  Indices all;
  for (const Indices& batch : *loader) {
    std::ranges::copy(batch, std::back_inserter(all));
  }
  return all;
}

TEST(DetSampler, EveryEpochIsAPermutation) {
  const Job job(layout(3, 1));
  Generator random({});
  for (const std::size_t size :
       {1UL, 2UL, 3UL, 4096UL, 4097UL, 8192UL, 8193UL, 5000 + (random() % 60000)}) {
    Indices order =
        whole_epoch(DetSampler(job, size, 1000), static_cast<std::int64_t>(random() % 99));
    Indices expected(size);
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_TRUE(size < 100 || order != expected);
    std::ranges::sort(order);
    EXPECT_EQ(order, expected);
  }
}

TEST(DetSampler, OrderDependsOnSeedAndEpochAndNotOnReplicasOrBatch) {
  const auto order = [](std::uint64_t seed, std::int64_t epoch, std::int64_t replicas,
                        std::int64_t batch) {
    const Job job(layout(replicas, 1, seed));
    return whole_epoch(DetSampler(job, 500, batch), epoch);
  };
  EXPECT_EQ(order(0, 1, 1, 500), order(0, 1, 7, 13));
  EXPECT_NE(order(0, 1, 1, 500), order(1, 0, 1, 500));
  EXPECT_NE(order(0, 1, 1, 500), order(std::uint64_t{1} << 40, 1, 1, 500));
}

TEST(DetSampler, TheTailIsKeptDroppedOrPadded) {
  const Job job(layout(3, 1));
  const auto epoch = [&](std::size_t size, Tail tail) {
    return whole_epoch(DetSampler(job, size, 4, SamplerOptions().shuffle(false).tail(tail)), 0);
  };
  EXPECT_EQ(epoch(6, Tail::Keep), (Indices{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(epoch(6, Tail::Drop), (Indices{0, 1, 2, 3}));
  EXPECT_EQ(epoch(6, Tail::Pad), (Indices{0, 1, 2, 3, 4, 5, 0, 1}));
  EXPECT_EQ(epoch(1, Tail::Pad), (Indices{0, 0, 0, 0}));

  // Dropping comes after shuffling, so no sample is left out for good.
  const DetSampler dropping(job, 7, 4, SamplerOptions().tail(Tail::Drop));
  std::set<std::size_t> seen;
  for (int number = 0; number < 20; ++number) {
    const Indices order = whole_epoch(dropping, number);
    seen.insert(order.begin(), order.end());
  }
  EXPECT_EQ(seen.size(), 7);
}

TEST(DetSampler, SeeksAnywhereInTenBillionSamples) {
  const Job job(layout(3, 1));
  constexpr std::size_t kHuge = 10'000'000'000;
  DetSampler sampler(job, kHuge, 10000);
  sampler.seek(5, sampler.batches() - 1);
  const Indices last = sampler.next(10000).value_or(Indices());
  EXPECT_EQ(std::set(last.begin(), last.end()).size(), 10000);
  EXPECT_LT(std::ranges::max(last), kHuge);
  EXPECT_NEAR(std::accumulate(last.begin(), last.end(), 0.0) / 10000 / kHuge, 0.5, 0.012);
  EXPECT_FALSE(sampler.next(10000));
}

TEST(DetSampler, SmallSetsGetEveryOrderEvenly) {
  const Job job(layout(1, 1));
  const DetSampler sampler(job, 5, 5);
  std::map<Indices, double> counts;
  for (int epoch = 0; epoch < 24000; ++epoch) {
    ++counts[sampler.indices(epoch, 0)];
  }
  ASSERT_EQ(counts.size(), 120);
  double chi_square = 0;
  for (const auto& entry : counts) {
    chi_square += std::pow(entry.second - 200, 2) / 200;
  }
  EXPECT_LT(chi_square, 173);  // The 99.9th percentile, with 119 degrees of freedom.
}

TEST(DetSampler, NeighboursInTheSmallestEncipheredSetAreIndependent) {
  const Job job(layout(1, 1));
  const DetSampler sampler(job, 4100, 2);
  // Coarse position of the first sample, against the fine difference to the second.
  std::array<double, 100> counts{};
  for (int epoch = 0; epoch < 20000; ++epoch) {
    const Indices pair = sampler.indices(epoch, 0);
    ++counts.at((pair[0] / 410 * 10) + ((pair[1] + 4100 - pair[0]) % 10));
  }
  double chi_square = 0;
  for (const double count : counts) {
    chi_square += std::pow(count - 200, 2) / 200;
  }
  EXPECT_LT(chi_square, 149);
}

TEST(DetSampler, TheStockLoaderGetsANewOrderWithOrWithoutSetEpoch) {
  const Job job(layout(3, 1));
  for (const std::size_t workers : {0, 3}) {
    DetSampler sampler(job, 50, 8);
    auto loader = torch::data::make_data_loader(Numbers(), sampler,
                                                torch::data::DataLoaderOptions(8).workers(workers));
    for (int epoch = 0; epoch < 3; ++epoch) {
      EXPECT_EQ(drain(loader), whole_epoch(sampler, epoch));
    }
    sampler.set_epoch(1);
    EXPECT_EQ(drain(loader), whole_epoch(sampler, 1));
    EXPECT_NE(whole_epoch(sampler, 0), whole_epoch(sampler, 1));
  }
}

TEST(DetSampler, ASavedPositionSurvivesTheStockLoadersReset) {
  const Job job(layout(3, 1));
  DetSampler sampler(job, 50, 8);
  sampler.seek(4, 6);
  std::stringstream stream;
  torch::serialize::OutputArchive out;
  sampler.save(out);
  out.save_to(stream);
  torch::serialize::InputArchive in;
  in.load_from(stream);

  DetSampler restored(job, 50, 8);
  restored.load(in);
  auto loader = torch::data::make_data_loader(Numbers(), restored, 8);
  EXPECT_EQ(drain(loader), sampler.indices(4, 6));
  EXPECT_TRUE(refused([&] { DetSampler(job, 51, 8).load(in); }, {"size 50", "size 51"}));
}

TEST(DetSampler, BadArgumentsAreRefused) {
  const Job job(layout(3, 1));
  EXPECT_TRUE(refused([&] { DetSampler(job, 0, 4); }, {"size"}));
  EXPECT_TRUE(refused([&] { DetSampler(job, 9, 0); }, {"global batch"}));
  EXPECT_TRUE(
      refused([&] { DetSampler(job, 3, 4, SamplerOptions().tail(Tail::Drop)); }, {"Tail::Keep"}));
  DetSampler sampler(job, 9, 4);
  EXPECT_TRUE(refused([&] { sampler.next(2); }, {"global batch is 4"}));
  EXPECT_TRUE(refused([&] { sampler.set_epoch(-1); }, {"epoch"}));
  EXPECT_TRUE(refused([&] { sampler.seek(0, 4); }, {"between 0 and 3"}));
  EXPECT_TRUE(refused([&] { sampler.reset(10); }, {"fixed at 9"}));
}

}  // namespace
}  // namespace detddp::test
