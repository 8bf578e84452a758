#pragma once

// Random fills of host memory, on the widest vector unit that the processor has.

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/philox.h"

namespace detddp::detail {

/// Values that a caller should fill and use at a time, to stay in the first-level cache.
inline constexpr std::size_t kFillChunk = 1024;

/// `out[i] = value_at(draw, distribution, first + i)`. `first` is a multiple of `kFillChunk`.
template <typename Distribution>
void fill(const Draw& draw, const Distribution& distribution, std::size_t first,
          std::span<typename Distribution::Value> out);

/// `out[i] = masked(values[i], keep[i], scale)`.
template <typename Real>
void apply_mask(const Real* values, const std::uint8_t* keep, Real scale, std::span<Real> out);

/// A uniformly random order of 0, 1, ..., by the Fisher-Yates shuffle.
void fill_permutation(const Draw& draw, std::span<std::int64_t> out);

}  // namespace detddp::detail
