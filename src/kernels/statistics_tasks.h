#pragma once

// Batchnorm's bookkeeping between replicas, in float64.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/foreach.h"

namespace detddp::detail {

/// The dtypes in which running statistics are read and written.
enum class StatisticType : std::uint8_t { Float32, Float64, Float16, BFloat16, Int64 };

/// Calls `use` with a zero of that type.
template <typename Use>
C10_HOST_DEVICE void with_type(StatisticType type, const Use& use) {
  switch (type) {
    case StatisticType::Float32:
      return use(float{});
    case StatisticType::Float64:
      return use(double{});
    case StatisticType::Float16:
      return use(c10::Half{});
    case StatisticType::BFloat16:
      return use(c10::BFloat16{});
    case StatisticType::Int64:
      return use(std::int64_t{});
  }
}

/// Gives a layer the weight `samples` if a byte of this buffer has changed.
struct ChangeTask {
  std::uint64_t items() const { return size; }

  C10_HOST_DEVICE void operator()(std::uint64_t index) const {
    if (before[index] != after[index]) {
      *weight = samples;
    }
  }

  const std::byte* before;
  const std::byte* after;
  std::uint64_t size;
  double* weight;
  double samples;
};

/// A buffer times its layer's weight. Without a weight it is -0, which changes no sum.
struct WeighTask {
  std::uint64_t items() const { return count; }

  C10_HOST_DEVICE void operator()(std::uint64_t index) const {
    with_type(type, [&](auto zero) {
      const auto value = static_cast<double>(static_cast<const decltype(zero)*>(values)[index]);
      out[index] = *weight > 0 ? value * *weight : -0.0;
    });
  }

  const void* values;
  const double* weight;
  double* out;
  std::uint64_t count;
  StatisticType type;
};

/// A buffer's weighted mean, or its old value if no replica gave the layer a weight.
struct MeanTask {
  std::uint64_t items() const { return count; }

  C10_HOST_DEVICE void operator()(std::uint64_t index) const {
    with_type(type, [&](auto zero) {
      using T = decltype(zero);
      T& result = static_cast<T*>(out)[index];
      if (*weight == 0) {
        result = static_cast<const T*>(old)[index];
      } else if constexpr (std::is_integral_v<T>) {
        result = static_cast<T>(std::nearbyint(sums[index] / *weight));
      } else {
        result = static_cast<T>(static_cast<RealFor<T>>(sums[index] / *weight));
      }
    });
  }

  const double* sums;
  const double* weight;
  const void* old;
  void* out;
  std::uint64_t count;
  StatisticType type;
};

/// Joins the moments of two sets of values, by the update of Chan, Golub and LeVeque, which never
/// subtracts two large sums. Each has three rows: the count, mean, and sum of squared deviations.
struct MergeMomentsTask {
  std::uint64_t items() const { return channels; }

  C10_HOST_DEVICE void operator()(std::uint64_t count) const {
    const std::uint64_t mean = count + channels;
    const std::uint64_t squares = mean + channels;
    if (right[count] > 0) {
      const double fraction = right[count] / (left[count] + right[count]);
      const double gap = right[mean] - left[mean];
      left[squares] += right[squares] + (gap * gap * left[count] * fraction);
      left[mean] += gap * fraction;
      left[count] += right[count];
    }
  }

  double* left;
  const double* right;
  std::uint64_t channels;
};

}  // namespace detddp::detail
