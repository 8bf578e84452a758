#include <cmath>
#include <cstring>
#include <random>

#include "kernels/cpu/random.h"
#include "kernels/distributions.h"
#include "support/checks.h"
#include "support/vector_targets.h"

namespace detddp::test {
namespace {

constexpr std::array kReals = {torch::kFloat, torch::kDouble, torch::kHalf, torch::kBFloat16};
constexpr std::int64_t kMany = 400000;

template <typename Distribution>
void expect_scalar_form(const Distribution& distribution) {
  using Value = typename Distribution::Value;
  std::mt19937_64 random(2);
  // The last start crosses into the upper word of the block counter.
  for (const std::size_t first :
       {std::size_t{0}, 3 * detail::kFillChunk, (std::size_t{1} << 34) - detail::kFillChunk}) {
    for (const std::size_t count : {1UL, 2UL, 63UL, 1 + (random() % 2500)}) {
      const detail::Draw draw{random(), random()};
      std::vector<Value> expected(count + 1, 77);
      for (std::size_t i = 0; i < count; ++i) {
        expected[i] = value_at(draw, distribution, first + i);
      }
      on_every_vector_target([&] {
        std::vector<Value> values(count + 1, 77);
        detail::fill(draw, distribution, first, std::span(values).first(count));
        EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(values)),
                                       std::as_bytes(std::span(expected))));
      });
    }
  }
}

TEST(RandomKernels, EveryVectorTargetEqualsTheScalarForm) {
  expect_scalar_form(detail::Uniform<float>{-1, 3, 1.999F});
  expect_scalar_form(detail::Uniform<double>{-1, 3, 1.999});
  expect_scalar_form(detail::Normal<float>{0.3F, 1.7F});
  expect_scalar_form(detail::Normal<double>{0.3, 1.7});
  expect_scalar_form(detail::Exponential<float>{0.7F});
  expect_scalar_form(detail::Exponential<double>{0.7});
  expect_scalar_form(detail::Bernoulli(0.3));
  expect_scalar_form(detail::NarrowIntegers{-5, 1000});
  expect_scalar_form(detail::WideIntegers{-5, std::uint64_t{3} << 60});
}

template <typename Real>
void expect_accurate_functions() {
  const auto allowed = static_cast<long double>(3 * std::numeric_limits<Real>::epsilon());
  std::mt19937_64 random(3);
  std::uniform_real_distribution<Real> unit(0, 1);
  for (int trial = 0; trial < 20000; ++trial) {
    const Real x = std::exp(-30 * unit(random) * unit(random));
    const Real angle = (unit(random) - Real{0.5}) * std::numbers::pi_v<Real> / 2;
    ASSERT_LE(std::abs(detail::portable_log(x) - logl(x)), allowed * std::abs(logl(x)));
    ASSERT_LE(std::abs(detail::portable_sin(angle) - sinl(angle)), allowed);
    ASSERT_LE(std::abs(detail::portable_cos(angle) - cosl(angle)), allowed);
  }
}

TEST(RandomKernels, OwnLogSineAndCosineAreAccurate) {
  expect_accurate_functions<float>();
  expect_accurate_functions<double>();
}

// Kolmogorov-Smirnov, on values that the true distribution function has mapped to [0, 1].
bool is_uniform(const at::Tensor& values) {
  const at::Tensor sorted = std::get<0>(values.to(torch::kDouble).flatten().sort());
  const auto count = static_cast<double>(sorted.numel());
  const at::Tensor even = (torch::arange(count, torch::kDouble) + 0.5) / count;
  return (sorted - even).abs().max().item<double>() * std::sqrt(count) < 1.95;
}

TEST(RandomKernels, ValuesFollowTheirDistributions) {
  const RandomScope scope(StreamKey{4});
  for (const auto type : {torch::kFloat, torch::kDouble}) {
    const auto empty = [&] { return torch::empty({kMany}, type); };
    EXPECT_TRUE(is_uniform((empty().uniform_(-2, 6) + 2) / 8));
    EXPECT_TRUE(is_uniform(torch::special::ndtr((empty().normal_(1, 3) - 1) / 3)));
    EXPECT_TRUE(is_uniform(torch::exp(-4 * empty().exponential_(4))));
    EXPECT_FALSE(is_uniform(torch::special::ndtr(empty().normal_(0, 1.03))));

    // The two values of a Box-Muller pair are independent: their angle and radius are uniform.
    const at::Tensor pairs = empty().normal_().view({-1, 2}).to(torch::kDouble);
    EXPECT_TRUE(is_uniform(
        (torch::atan2(pairs.select(1, 0), pairs.select(1, 1)) / (2 * std::numbers::pi)) + 0.5));
    EXPECT_TRUE(is_uniform(torch::exp(-pairs.square().sum(1) / 2)));
    EXPECT_NEAR(empty().bernoulli_(0.2).mean().item<double>(), 0.2, 0.003);
    EXPECT_NEAR(torch::bernoulli(empty().fill_(0.7)).mean().item<double>(), 0.7, 0.003);
  }
  for (const std::int64_t count : {std::int64_t{3} << 30, std::int64_t{3} << 61}) {
    EXPECT_TRUE(
        is_uniform(torch::randint(count, {kMany}, torch::kLong).to(torch::kDouble) / count));
  }
}

TEST(RandomKernels, RandpermReachesEveryOrderEvenly) {
  const RandomScope scope(StreamKey{5});
  std::map<std::int64_t, int> counts;
  const at::Tensor digits = torch::tensor({1, 4, 16, 64});
  for (int trial = 0; trial < 12000; ++trial) {
    ++counts[torch::randperm(4, torch::kLong).dot(digits).item<std::int64_t>()];
  }
  ASSERT_EQ(counts.size(), 24);
  for (const auto& entry : counts) {
    EXPECT_NEAR(entry.second, 500, 90);
  }
  EXPECT_TRUE(same_bits(std::get<0>(torch::randperm(5000, torch::kInt).sort()),
                        torch::arange(5000, torch::kInt)));
}

TEST(RandomKernels, EndsOfIntervalsHold) {
  const RandomScope scope(StreamKey{6});
  for (const auto type : kReals) {
    const at::Tensor values = torch::empty({kMany}, type).uniform_(1, 2);
    EXPECT_GE(values.min().item<double>(), 1);
    EXPECT_LT(values.max().item<double>(), 2);
    EXPECT_TRUE(values.uniform_(3, 3).eq(3).all().item<bool>());
    EXPECT_TRUE(values.bernoulli_(1).all().item<bool>());
    EXPECT_FALSE(values.bernoulli_(0).any().item<bool>());
  }
  const at::Tensor bytes = torch::empty({kMany}, torch::kChar).random_();
  EXPECT_EQ(bytes.min().item<int>(), 0);
  EXPECT_EQ(bytes.max().item<int>(), 127);
}

TEST(RandomKernels, ValuesDependOnTheIndexAndNotOnStrides) {
  const std::vector<std::function<at::Tensor(at::Tensor)>> fills = {
      [](const at::Tensor& t) { return t.uniform_(); },
      [](const at::Tensor& t) { return t.normal_(); },
      [](const at::Tensor& t) { return t.exponential_(); },
      [](const at::Tensor& t) { return t.bernoulli_(0.4); },
      [](const at::Tensor& t) { return t.random_(100); },
      [](const at::Tensor& t) { return torch::dropout(t.fill_(1), 0.4, true); }};
  for (const auto type : kReals) {
    for (const auto& fill : fills) {
      const auto drawn = [&](const at::Tensor& tensor, std::uint64_t seed = 8) {
        const RandomScope scope(StreamKey{seed});
        return fill(tensor);
      };
      const at::Tensor expected = drawn(torch::empty({37, 61}, type));
      const at::Tensor wider = torch::full({37, 122}, -9, type);
      EXPECT_TRUE(same_bits(drawn(torch::empty({61, 37}, type).t()), expected));
      EXPECT_TRUE(same_bits(drawn(wider.slice(1, 1, 122, 2)), expected));
      EXPECT_TRUE(wider.slice(1, 0, 122, 2).eq(-9).all().item<bool>());
      EXPECT_TRUE(same_bits(drawn(torch::empty({5}, type)), expected[0].slice(0, 0, 5)));
      EXPECT_FALSE(same_bits(drawn(torch::empty({37, 61}, type), 9), expected));
    }
  }
}

TEST(RandomKernels, DropoutScalesWhatItKeepsInBothDirections) {
  const RandomScope scope(StreamKey{10});
  for (const auto type : kReals) {
    const at::Tensor input = (torch::rand({300, 70}) + 1).to(type).t().requires_grad_();
    const at::Tensor output = torch::dropout(input, 0.3, true);
    const at::Tensor seed = torch::randn(output.sizes()).to(type);
    output.backward(seed);
    const at::Tensor factor = output.ne(0).to(torch::kDouble) / 0.7;
    const double tolerance = input.element_size() == 2 ? 0x1p-8 : 1e-6;
    EXPECT_NEAR(factor.mean().item<double>(), 1, 0.02);
    EXPECT_TRUE(close_to(output, input * factor, tolerance));
    EXPECT_TRUE(close_to(input.grad(), seed * factor, tolerance));
    EXPECT_FALSE(torch::dropout(input, 1, true).any().item<bool>());
    EXPECT_TRUE(same_bits(torch::dropout(input, 0.5, false), input));
  }
}

TEST(RandomKernels, RefuseWhatLibTorchRefuses) {
  const std::vector<std::function<void()>> mistakes = {
      [] { torch::empty({2}).uniform_(2, 1); },
      [] { torch::empty({2}, torch::kHalf).uniform_(0, 1e6); },
      [] { torch::empty({2}, torch::kLong).uniform_(); },
      [] { torch::empty({2}).normal_(0, -1); },
      [] { torch::empty({2}, torch::kInt).normal_(); },
      [] { at::normal(torch::zeros({2}), -torch::ones({2})); },
      [] { torch::empty({2}).exponential_(-1); },
      [] { torch::empty({2}).bernoulli_(1.5); },
      [] { torch::bernoulli(torch::full({2}, -0.5)); },
      [] { torch::empty({2}).bernoulli_(torch::zeros({3})); },
      [] { torch::empty({2}).random_(5, 5); },
      [] { torch::empty({2}, torch::kByte).random_(0, 300); },
      [] { torch::randperm(-1); },
      [] { torch::randperm(5000, torch::kHalf); },
      [] { torch::dropout(torch::ones({2}), 1.5, true); },
      [] { torch::empty({1}).expand({4}).uniform_(); },
      [] { torch::zeros({2}, torch::requires_grad()).normal_(); }};
  for (std::size_t i = 0; i < mistakes.size(); ++i) {
    EXPECT_THROW(mistakes[i](), c10::Error) << "stock, " << i;
    const RandomScope scope(StreamKey{});
    EXPECT_THROW(mistakes[i](), c10::Error) << "in a scope, " << i;
  }
}

}  // namespace
}  // namespace detddp::test
