#pragma once

// Logarithm, sine and cosine from +, -, * and / alone. IEEE 754 rounds those correctly, so these
// give the same bits on every processor, which the C library's do not. They have no branches, so
// loops over them vectorise.

#include <c10/macros/Macros.h>

#include <bit>
#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>

#define DETDDP_ELEMENT_FN C10_HOST_DEVICE C10_ALWAYS_INLINE

namespace detddp::detail {

/// The sum of `Series::coefficient(k) * x^k` for k in [kFirst, kTerms), by Horner's rule.
template <typename Series, int kTerms, int kFirst = 0, typename Real>
DETDDP_ELEMENT_FN Real horner(Real x) {
  constexpr auto kCoefficient = static_cast<Real>(Series::coefficient(kFirst));
  if constexpr (kFirst + 1 == kTerms) {
    return kCoefficient;
  } else {
    return kCoefficient + (x * horner<Series, kTerms, kFirst + 1>(x));
  }
}

/// atanh(s) / s, in powers of s^2.
struct AtanhSeries {
  C10_HOST_DEVICE static constexpr double coefficient(int k) { return 1.0 / ((2 * k) + 1); }
};

/// cos(x) for kOffset 0 and sin(x) / x for kOffset 1, in powers of x^2.
template <int kOffset>
struct CircleSeries {
  C10_HOST_DEVICE static constexpr double coefficient(int k) {
    double factorial = 1;
    for (int i = 2; i <= (2 * k) + kOffset; ++i) {
      factorial *= i;
    }
    return (k % 2 == 0 ? 1 : -1) / factorial;
  }
};

/// The natural logarithm of a positive, normal number.
template <typename Real>
DETDDP_ELEMENT_FN Real portable_log(Real x) {
  constexpr bool kSingle = std::is_same_v<Real, float>;
  using Bits = std::conditional_t<kSingle, std::int32_t, std::int64_t>;
  constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  constexpr auto kRootHalf = std::bit_cast<Bits>(std::numbers::sqrt2_v<Real> / 2);

  // x = mantissa * 2^exponent, with the mantissa in [sqrt(1/2), sqrt(2)).
  const auto bits = std::bit_cast<Bits>(x);
  const Bits exponent = (bits - kRootHalf) >> kFractionBits;
  const auto mantissa = std::bit_cast<Real>(static_cast<Bits>(bits - (exponent << kFractionBits)));

  const Real s = (mantissa - 1) / (mantissa + 1);
  const Real log_mantissa = (2 * s) * horner<AtanhSeries, kSingle ? 5 : 11>(s * s);
  return (static_cast<Real>(static_cast<std::int32_t>(exponent)) *
          std::numbers::ln2_v<Real>)+log_mantissa;
}

template <typename Real>
inline constexpr int kCircleTerms = std::is_same_v<Real, float> ? 5 : 9;

/// For |x| <= pi/4.
template <typename Real>
DETDDP_ELEMENT_FN Real portable_sin(Real x) {
  return x * horner<CircleSeries<1>, kCircleTerms<Real>>(x * x);
}

/// For |x| <= pi/4.
template <typename Real>
DETDDP_ELEMENT_FN Real portable_cos(Real x) {
  return horner<CircleSeries<0>, kCircleTerms<Real>>(x * x);
}

}  // namespace detddp::detail
