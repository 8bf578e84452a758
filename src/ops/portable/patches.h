#pragma once

// A convolution's input as a matrix of patches: one row for each sample and output position, and
// one column for each kernel position and channel of one group. Padding reads as zero.

#include <detddp/range.h>

#include <array>
#include <cstdint>

namespace detddp::detail {

/// One spatial axis. An axis that a convolution lacks has these defaults.
struct Axis {
  std::int64_t input = 1;
  std::int64_t output = 1;
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t dilation = 1;
};

/// Of an image that is dense with its channels last.
struct Patches {
  std::array<Axis, 3> axes;
  std::int64_t samples = 0;
  std::int64_t channels = 0;
  std::int64_t groups = 1;

  std::int64_t rows() const { return samples * axes[0].output * axes[1].output * axes[2].output; }
  std::int64_t columns() const {
    return axes[0].kernel * axes[1].kernel * axes[2].kernel * (channels / groups);
  }

  /// Writes these rows of a group's matrix.
  void gather(const float* image, std::int64_t group, Range rows, float* matrix) const;
  /// Adds each number of these rows to its place in the image, in row-major order.
  void scatter_add(const float* matrix, std::int64_t group, Range rows, float* image) const;
};

}  // namespace detddp::detail
