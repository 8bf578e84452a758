#include <atomic>
#include <random>
#include <set>
#include <thread>

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

using std::chrono::microseconds;
using torch::data::transforms::Stack;

constexpr std::size_t kSize = 26;

// Each sample is noise, labelled with its index.
struct Noise : torch::data::Dataset<Noise> {
  explicit Noise(std::function<void(std::size_t)> hook = [](std::size_t /*index*/) {})
      : before(std::move(hook)) {}

  Example get(std::size_t index) override {
    before(index);
    return {torch::randn({3}), torch::tensor(static_cast<std::int64_t>(index))};
  }
  std::optional<std::size_t> size() const override { return kSize; }

  std::function<void(std::size_t)> before;
};

using Loader = DataLoader<Example>;

Loader loader_of(const Job& job, Noise data, const LoaderOptions& options, bool shuffle = true) {
  return make_data_loader(data.map(Stack<>()),
                          DetSampler(job, kSize, 8, SamplerOptions().shuffle(shuffle)), options);
}

at::Tensor gather(Loader& loader, std::int64_t epoch, at::Tensor Example::* part = &Example::data,
                  std::int64_t first_batch = 0) {
  std::vector<at::Tensor> parts;
  for (const auto& batch : loader.epoch(epoch, first_batch)) {
    for (const Example& shard : batch.shards) {
      parts.push_back(shard.*part);
    }
  }
  return torch::cat(parts);
}

TEST(DataLoader, NoiseDiffersBySampleAndEpochButNeverByWorkersOrTiming) {
  const Noise sleepy([](std::size_t /*index*/) {
    std::this_thread::sleep_for(microseconds(std::random_device()() % 500));
  });
  const auto load = [&](std::int64_t workers, std::int64_t prefetch, std::int64_t epoch) {
    const Job job(layout(3, 1));
    Loader loader =
        loader_of(job, sleepy, LoaderOptions().workers(workers).prefetch(prefetch), false);
    return gather(loader, epoch);
  };
  const at::Tensor expected = load(0, 1, 0);
  for (const std::int64_t workers : {1, 2, 8}) {
    EXPECT_TRUE(same_bits(load(workers, 1, 0), expected));
    EXPECT_TRUE(same_bits(load(workers, 5, 0), expected));
  }
  const at::Tensor both = torch::cat({expected, load(2, 2, 1)});
  EXPECT_EQ(std::get<0>(at::_unique(both)).numel(), both.numel());
}

TEST(DataLoader, ShardsFollowTheSamplerAndEmptyOnesAreLeftOut) {
  const Job job(layout(3, 1));
  Loader loader = loader_of(job, Noise(), {});
  std::vector<std::vector<std::int64_t>> sizes;
  for (const auto& batch : loader.epoch(2)) {
    std::vector<std::size_t> indices;
    sizes.emplace_back();
    for (const Example& shard : batch.shards) {
      sizes.back().push_back(shard.target.size(0));
      std::copy_n(shard.target.data_ptr<std::int64_t>(), shard.target.size(0),
                  std::back_inserter(indices));
    }
    EXPECT_EQ(indices, loader.sampler().indices(2, batch.shape.index));
  }
  EXPECT_EQ(sizes, (decltype(sizes){{3, 3, 2}, {3, 3, 2}, {3, 3, 2}, {1, 1}}));
}

TEST(DataLoader, StartsInMidEpochWithTheSameBits) {
  const Job job(layout(3, 1));
  Loader loader = loader_of(job, Noise(), LoaderOptions().workers(2));
  EXPECT_TRUE(same_bits(gather(loader, 1, &Example::data, 2), gather(loader, 1).slice(0, 16)));
  EXPECT_FALSE(loader.epoch(1, 4).next());
}

TEST(DataLoader, TwoLoadersDrawDifferentlyAndLeaveTheMainStreamAlone) {
  const Job job(layout(3, 1));
  Loader first = loader_of(job, Noise(), LoaderOptions().workers(0));
  Loader second = loader_of(job, Noise(), LoaderOptions().workers(0).name("second"));
  EXPECT_TRUE(same_bits(gather(first, 0, &Example::target), gather(second, 0, &Example::target)));
  EXPECT_FALSE(same_bits(gather(first, 0), gather(second, 0)));
  EXPECT_EQ(current_generator().draws(), 0);
  EXPECT_TRUE(
      refused([&] { loader_of(job, Noise(), LoaderOptions().name("second")); }, {"already has"}));
}

TEST(DataLoader, PrefetchIsBounded) {
  const Job job(layout(3, 1));
  std::atomic<int> loaded = 0;
  Loader loader = loader_of(job, Noise([&](std::size_t /*index*/) { ++loaded; }),
                            LoaderOptions().workers(4).prefetch(1));
  auto epoch = loader.epoch(0);
  for (const int expected : {8 + 8, 16 + 8}) {
    epoch.next();
    while (loaded < expected) {
      std::this_thread::yield();
    }
    std::this_thread::sleep_for(microseconds(30000));
    EXPECT_EQ(loaded, expected);
  }
}

TEST(DataLoader, MoreWorkersThanCoresWaitAtOnce) {
  const Job job(layout(8, 1));
  std::atomic<int> arrived = 0;
  std::atomic<int> saw_all = 0;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  const Noise waiting([&](std::size_t /*index*/) {
    ++arrived;
    while (arrived < 8 && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(microseconds(100));
    }
    saw_all += arrived >= 8 ? 1 : 0;
  });
  loader_of(job, waiting, LoaderOptions().workers(8).prefetch(1)).epoch(0, 0).next();
  EXPECT_EQ(saw_all, arrived);
}

TEST(DataLoader, AFailureNamesItsLowestRankAndTheLoaderGoesOn) {
  for (const std::int64_t workers : {0, 3}) {
    const Job job(layout(3, 1));
    const Noise faulty([](std::size_t index) {
      if (index == 12 || index == 15) {
        throw std::out_of_range("unreadable file");
      }
    });
    Loader loader = loader_of(job, faulty, LoaderOptions().workers(workers), false);
    auto epoch = loader.epoch(0);
    EXPECT_TRUE(epoch.next());
    try {
      epoch.next();
      ADD_FAILURE();
    } catch (const ReplicaError& error) {
      EXPECT_EQ(error.rank(), 1);
      EXPECT_TRUE(mentions(error.what(), {"rank 1", "batch 1", "unreadable file"}));
      EXPECT_THROW(std::rethrow_exception(error.cause()), std::out_of_range);
    }
    EXPECT_EQ(epoch.next().value_or(Batch<Example>()).shape.index, 2);
    EXPECT_TRUE(loader.epoch(1).next());
  }
}

TEST(DataLoader, PassesMayBeAbandonedAtAnyPoint) {
  const Job job(layout(3, 1));
  Loader loader = loader_of(job, Noise(), LoaderOptions().workers(3));
  const at::Tensor expected = gather(loader, 0);
  for (int trial = 0; trial < 100; ++trial) {
    auto epoch = loader.epoch(trial);
    for (int batch = 0; batch < trial % 6; ++batch) {
      epoch.next();
    }
  }
  auto stale = loader.epoch(0);
  EXPECT_TRUE(same_bits(gather(loader, 0), expected));
  EXPECT_TRUE(refused([&] { stale.next(); }, {"two loaders"}));
}

TEST(DataLoader, BadArgumentsAreRefused) {
  const Job job(layout(3, 1));
  EXPECT_TRUE(
      refused([&] { make_data_loader(Noise(), DetSampler(job, 99, 8)); }, {"26 samples", "99"}));
  EXPECT_TRUE(refused([&] { loader_of(job, Noise(), LoaderOptions().workers(-1)); }, {"workers"}));
  EXPECT_TRUE(refused([&] { loader_of(job, Noise(), LoaderOptions().prefetch(0)); }, {"prefetch"}));
  EXPECT_TRUE(refused([&] { loader_of(job, Noise(), {}).epoch(0, 5); }, {"batch"}));
  EXPECT_TRUE(refused([&] { scatter(job, torch::ones({3}), torch::ones({4})); }, {"3 rows"}));
  EXPECT_TRUE(
      refused([&] { scatter(job, torch::ones({3}, torch::requires_grad()), torch::ones({3})); },
              {"requires a gradient"}));
}

}  // namespace
}  // namespace detddp::test
