#pragma once

// From random words to values. A distribution turns each run of `kWords` words of a draw into
// `kValues` values. This is the only source of these maps, for every vector width and device, and
// it is a stored format: see docs/formats.md before changing an operation.

#include <cmath>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "kernels/philox.h"
#include "kernels/portable_math.h"

namespace detddp::detail {

template <typename Real>
inline constexpr int kWordsPerReal = sizeof(Real) / sizeof(std::uint32_t);

/// Goes through int32, which every vector unit converts. `word` is below 2^31.
template <typename Real>
DETDDP_ELEMENT_FN Real to_real(std::uint32_t word) {
  return static_cast<Real>(static_cast<std::int32_t>(word));
}

/// In [0, 1), on a grid of 2^-24 or 2^-53.
template <typename Real>
DETDDP_ELEMENT_FN Real unit(const std::uint32_t* words) {
  if constexpr (std::is_same_v<Real, float>) {
    return to_real<float>(words[0] >> 8) * 0x1p-24F;
  } else {
    return (to_real<double>(words[0] >> 5) * 0x1p-27) + (to_real<double>(words[1] >> 6) * 0x1p-53);
  }
}

/// In (0, 1), and down to 2^-32 or 2^-53, which sets how far the tails reach.
template <typename Real>
DETDDP_ELEMENT_FN Real open_unit(const std::uint32_t* words) {
  if constexpr (std::is_same_v<Real, float>) {
    constexpr float kBelowOne = 1 - 0x1p-24F;
    const float value = (to_real<float>(words[0] >> 1) + 0.5F) * 0x1p-31F;
    return value < kBelowOne ? value : kBelowOne;
  } else {
    return (to_real<double>(words[0] >> 6) * 0x1p-26) +
           ((to_real<double>(words[1] >> 6) + 0.5) * 0x1p-52);
  }
}

template <typename Real>
struct Uniform {
  using Value = Real;
  static constexpr int kWords = kWordsPerReal<Real>;
  static constexpr int kValues = 1;

  Real low;
  Real width;
  /// The largest result, which keeps rounding from reaching the interval's open end.
  Real top;

  DETDDP_ELEMENT_FN void operator()(const std::uint32_t* words, Value* out) const {
    const Real value = low + (unit<Real>(words) * width);
    *out = value < top ? value : top;
  }
};

/// The Box-Muller transform.
template <typename Real>
struct Normal {
  using Value = Real;
  static constexpr int kWords = 2 * kWordsPerReal<Real>;
  static constexpr int kValues = 2;

  Real mean;
  Real deviation;

  DETDDP_ELEMENT_FN void operator()(const std::uint32_t* words, Value* out) const {
    const Real radius = std::sqrt(-2 * portable_log(open_unit<Real>(words)));

    // An angle within a quarter turn, and two bits that `unit` ignores to pick the quarter.
    const std::uint32_t* turn = words + kWordsPerReal<Real>;
    const Real angle = (unit<Real>(turn) - Real{0.5}) * (std::numbers::pi_v<Real> / 2);
    const Real cosine = portable_cos(angle);
    const Real sine = portable_sin(angle);
    const bool swap = (*turn & 1) != 0;
    const Real length = (*turn & 2) != 0 ? -radius : radius;

    out[0] = mean + ((length * (swap ? sine : cosine)) * deviation);
    out[1] = mean + ((length * (swap ? cosine : sine)) * deviation);
  }
};

template <typename Real>
struct Exponential {
  using Value = Real;
  static constexpr int kWords = kWordsPerReal<Real>;
  static constexpr int kValues = 1;

  Real mean;

  DETDDP_ELEMENT_FN void operator()(const std::uint32_t* words, Value* out) const {
    *out = -portable_log(open_unit<Real>(words)) * mean;
  }
};

/// 1 with probability p, rounded down to a multiple of 2^-32, and otherwise 0.
struct Bernoulli {
  using Value = std::uint8_t;
  static constexpr int kWords = 1;
  static constexpr int kValues = 1;

  C10_HOST_DEVICE explicit Bernoulli(double p)
      : threshold(low_word(static_cast<std::uint64_t>(p * 0x1p32))), certain(p == 1 ? 1 : 0) {}

  std::uint32_t threshold;
  std::uint32_t certain;

  DETDDP_ELEMENT_FN void operator()(const std::uint32_t* words, Value* out) const {
    *out = static_cast<Value>((*words < threshold ? 1U : 0U) | certain);
  }
};

/// `low` plus the whole part of `count` times a random fraction of `kWordCount` words. With no
/// rejection, each value has fixed words, and its probability is off by at most one part in 2^32.
template <int kWordCount>
struct Integers {
  using Value = std::int64_t;
  static constexpr int kWords = kWordCount;
  static constexpr int kValues = 1;

  std::int64_t low;
  /// With two words, at most 2^32. With four, 0 stands for 2^64.
  std::uint64_t count;

  DETDDP_ELEMENT_FN void operator()(const std::uint32_t* words, Value* out) const {
    std::uint64_t offset = 0;
    if constexpr (kWords == 2) {
      offset = ((words[1] * count) + ((words[0] * count) >> 32)) >> 32;
    } else {
      using Wide = __uint128_t;
      const std::uint64_t lower = join_words(words[0], words[1]);
      const std::uint64_t upper = join_words(words[2], words[3]);
      const Wide scaled = (Wide{upper} * count) + ((Wide{lower} * count) >> 64);
      offset = count == 0 ? upper : static_cast<std::uint64_t>(scaled >> 64);
    }
    *out = static_cast<Value>(static_cast<std::uint64_t>(low) + offset);
  }
};

using NarrowIntegers = Integers<2>;
using WideIntegers = Integers<4>;

/// Calls `use` with the distribution of `count` integers from `low` on. 0 stands for 2^64.
template <typename Use>
void with_integers(std::int64_t low, std::uint64_t count, const Use& use) {
  if (count != 0 && count <= std::uint64_t{1} << 32) {
    use(NarrowIntegers{low, count});
  } else {
    use(WideIntegers{low, count});
  }
}

/// The scalar form of a fill: the value at `index`, from that element's block alone.
template <typename Distribution>
C10_HOST_DEVICE typename Distribution::Value value_at(const Draw& draw,
                                                      const Distribution& distribution,
                                                      std::uint64_t index) {
  const std::uint64_t word = index / Distribution::kValues * Distribution::kWords;
  const PhiloxBlock block = draw.block(word / 4);
  std::array<typename Distribution::Value, Distribution::kValues> values{};
  distribution(&block[word % 4], values.data());
  return values[index % Distribution::kValues];
}

/// One element of dropout. A dropped NaN or infinity gives NaN, as it does in LibTorch.
template <typename Real>
DETDDP_ELEMENT_FN Real masked(Real value, std::uint8_t keep, Real scale) {
  return (value * static_cast<Real>(keep)) * scale;
}

}  // namespace detddp::detail
