#pragma once

// The optimizer updates of cpu/update.h for a GPU, one element at a time. The operations are the
// same, in the same order, and so are the bits.

#include <c10/macros/Macros.h>

#include <cmath>
#include <cstdint>

#include "kernels/cpu/update.h"
#include "kernels/foreach.h"

namespace detddp::detail {

template <typename Scalar>
struct SgdTask {
  using Real = RealFor<Scalar>;

  static SgdTask of(const SgdRule& rule, const UpdateArrays<Scalar>& arrays) {
    return {.arrays = arrays,
            .minus_rate = static_cast<Real>(-rule.rate),
            .decay = static_cast<Real>(rule.decay),
            .momentum = static_cast<Real>(rule.momentum),
            .undamped = static_cast<Real>(1 - rule.dampening),
            .decays = rule.decay != 0,
            .nesterov = rule.nesterov,
            .first_step = rule.first_step};
  }

  std::uint64_t items() const { return arrays.count; }

  C10_HOST_DEVICE void operator()(std::uint64_t index) const {
    const auto weight = static_cast<Real>(arrays.weight[index]);
    auto step = static_cast<Real>(arrays.gradient[index]);
    if (decays) {
      step = step + (decay * weight);
    }
    if (arrays.first != nullptr) {
      const Real velocity =
          first_step ? step
                     : (momentum * static_cast<Real>(arrays.first[index])) + (undamped * step);
      arrays.first[index] = static_cast<Scalar>(velocity);
      step = nesterov ? step + (momentum * velocity) : velocity;
    }
    arrays.weight[index] = static_cast<Scalar>(weight + (minus_rate * step));
  }

  UpdateArrays<Scalar> arrays;
  Real minus_rate;
  Real decay;
  Real momentum;
  Real undamped;
  bool decays;
  bool nesterov;
  bool first_step;
};

template <typename Scalar>
struct AdamTask {
  using Real = RealFor<Scalar>;

  /// An exponential moving average.
  struct Average {
    static Average of(double beta) {
      return {static_cast<Real>(beta), static_cast<Real>(1 - beta)};
    }
    C10_HOST_DEVICE Real update(Scalar& stored, Real value) const {
      const Real average = (of_old * static_cast<Real>(stored)) + (of_new * value);
      stored = static_cast<Scalar>(average);
      return average;
    }

    Real of_old;
    Real of_new;
  };

  static AdamTask of(const AdamRule& rule, const UpdateArrays<Scalar>& arrays) {
    return {.arrays = arrays,
            .minus_step_size = static_cast<Real>(-rule.step_size),
            .decay = static_cast<Real>(rule.decay),
            .shrink = static_cast<Real>(rule.shrink),
            .first_moment = Average::of(rule.beta1),
            .second_moment = Average::of(rule.beta2),
            .unbias = static_cast<Real>(rule.unbias),
            .eps = static_cast<Real>(rule.eps),
            .decays = rule.decay != 0};
  }

  std::uint64_t items() const { return arrays.count; }

  C10_HOST_DEVICE void operator()(std::uint64_t index) const {
    const Real weight = static_cast<Real>(arrays.weight[index]) * shrink;
    auto gradient = static_cast<Real>(arrays.gradient[index]);
    if (decays) {
      gradient = gradient + (decay * weight);
    }
    const Real first = first_moment.update(arrays.first[index], gradient);
    Real second = second_moment.update(arrays.second[index], gradient * gradient);
    if (arrays.largest_second != nullptr) {
      const auto largest = static_cast<Real>(arrays.largest_second[index]);
      second = largest > second ? largest : second;
      arrays.largest_second[index] = static_cast<Scalar>(second);
    }
    const Real scale = eps + (unbias * std::sqrt(second));
    arrays.weight[index] = static_cast<Scalar>(weight + (minus_step_size * (first / scale)));
  }

  UpdateArrays<Scalar> arrays;
  Real minus_step_size;
  Real decay;
  Real shrink;
  Average first_moment;
  Average second_moment;
  Real unbias;
  Real eps;
  bool decays;
};

}  // namespace detddp::detail
