#include <random>
#include <set>

#include "kernels/philox.h"
#include "support/checks.h"

namespace detddp::test {
namespace {

using detail::philox;
using detail::PhiloxBlock;

TEST(Generator, PhiloxGivesThePublishedAnswers) {
  constexpr std::uint32_t kOnes = 0xffffffff;
  EXPECT_EQ(philox({}, {}), (PhiloxBlock{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox({kOnes, kOnes, kOnes, kOnes}, {kOnes, kOnes}),
            (PhiloxBlock{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0}),
            (PhiloxBlock{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(Generator, EveryBitOfEveryFieldCounts) {
  std::set<std::uint64_t> values{Generator({})()};
  for (int bit = 0; bit < 64; ++bit) {
    const std::uint64_t one = std::uint64_t{1} << bit;
    for (const StreamKey& key :
         {StreamKey{.seed = one}, {.rank = one}, {.thread = one}, {.epoch = one}}) {
      values.insert(Generator(key)());
    }
    Generator generator({});
    generator.seek(one, 0);
    values.insert(generator());
    generator.seek(0, one);
    values.insert(generator());
  }
  EXPECT_EQ(values.size(), 1 + (6 * 64));
}

TEST(Generator, NeighbouringKeysAreUncorrelated) {
  constexpr std::int64_t kCount = 40000;
  std::vector<at::Tensor> streams;
  for (std::uint64_t n = 0; n < 81; ++n) {
    const RandomScope scope(StreamKey{n % 3, n / 3 % 3, n / 9 % 3, n / 27});
    streams.push_back(torch::rand({kCount + 1}, torch::kDouble));
    streams.push_back(torch::rand({kCount + 1}, torch::kDouble));
  }
  const at::Tensor all = torch::stack(streams);
  // Each stream, and each shifted by one element, against all others.
  const at::Tensor correlation =
      torch::corrcoef(torch::cat({all.slice(1, 1), all.slice(1, 0, -1)})).fill_diagonal_(0);
  EXPECT_LT(correlation.abs().max().item<double>(), 5.5 / std::sqrt(kCount));
  EXPECT_NEAR(correlation.std().item<double>() * std::sqrt(kCount), 1, 0.03);
}

TEST(Generator, StateReadsBackExactlyAndContinues) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    Generator original({random(), random(), random(), random()});
    original.seek(random(), random());
    Generator restored = Generator::from_state(original.state());
    EXPECT_EQ(restored.state(), original.state());
    EXPECT_EQ(restored(), original());
  }
}

TEST(Generator, ADamagedStateIsRefused) {
  const std::vector<std::uint8_t> state = Generator({1, 2, 3, 4}).state();
  for (std::size_t size = 0; size < state.size(); ++size) {
    EXPECT_THROW(Generator::from_state(std::span(state).first(size)), Error);
  }
  for (std::size_t bit = 0; bit < 8 * state.size(); ++bit) {
    auto flipped = state;
    flipped[bit / 8] ^= static_cast<std::uint8_t>(1 << (bit % 8));
    EXPECT_THROW(Generator::from_state(flipped), Error);
  }
  auto longer = state;
  longer.push_back(0);
  EXPECT_TRUE(refused([&] { Generator::from_state(longer); }, {"expected 64 bytes"}));
  EXPECT_TRUE(refused([] { Generator::from_state(std::vector<std::uint8_t>(64)); },
                      {"not a generator's state"}));
}

TEST(Generator, ServesTheStandardLibraryAndOwnCode) {
  static_assert(std::uniform_random_bit_generator<Generator>);
  EXPECT_TRUE(refused([] { current_generator(); }, {"RandomScope"}));
  const RandomScope scope(StreamKey{7});
  std::set<std::int64_t> faces;
  for (int roll = 0; roll < 200; ++roll) {
    faces.insert(current_generator().integer(-2, 3));
  }
  EXPECT_EQ(faces, (std::set<std::int64_t>{-2, -1, 0, 1, 2}));
  EXPECT_EQ(scope.generator().draws(), 200);
  EXPECT_TRUE(refused([] { current_generator().integer(3, 3); }, {"less than"}));

  Generator twin = current_generator();
  EXPECT_EQ(twin.uniform(), torch::rand({}, torch::kDouble).item<double>());
}

}  // namespace
}  // namespace detddp::test
