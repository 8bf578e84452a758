#include "ops/portable/patches.h"

#include <algorithm>

namespace detddp::detail {
namespace {

// Replaces each offset with `count` that start there, and lie `step` apart.
void spread(std::vector<std::int64_t>& offsets, std::int64_t count, std::int64_t step) {
  std::vector<std::int64_t> finer(offsets.size() * count);
  auto next = finer.begin();
  for (const std::int64_t offset : offsets) {
    for (std::int64_t index = 0; index < count; ++index) {
      *next++ = offset + (index * step);
    }
  }
  offsets = std::move(finer);
}

}  // namespace

Patches::Patches(const std::array<Axis, 3>& axes, std::int64_t samples, std::int64_t channels,
                 std::int64_t groups)
    : axes_(axes),
      group_channels_(channels / groups),
      strides_{axes[1].padded() * axes[2].padded() * channels, axes[2].padded() * channels,
               channels},
      sample_stride_(axes[0].padded() * strides_[0]),
      row_offsets_{0},
      column_offsets_{0} {
  spread(row_offsets_, samples, sample_stride_);
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    spread(row_offsets_, axes[axis].output, axes[axis].stride * strides_[axis]);
    spread(column_offsets_, axes[axis].kernel, axes[axis].dilation * strides_[axis]);
  }
  spread(column_offsets_, group_channels_, 1);
}

// Calls `copy(offset in the images, offset in the padded ones, count)`.
template <typename Copy>
void Patches::for_each_line(std::int64_t samples, const Copy& copy) const {
  const std::int64_t length = axes_[2].input * strides_[2];
  std::int64_t line = 0;
  for (std::int64_t sample = 0; sample < samples; ++sample) {
    const std::int64_t start = (sample * sample_stride_) + (axes_[2].padding * strides_[2]);
    for (std::int64_t z = axes_[0].padding; z < axes_[0].padding + axes_[0].input; ++z) {
      for (std::int64_t y = axes_[1].padding; y < axes_[1].padding + axes_[1].input; ++y) {
        copy(line++ * length, start + (z * strides_[0]) + (y * strides_[1]), length);
      }
    }
  }
}

void Patches::pad(const float* images, std::int64_t samples, float* padded) const {
  for_each_line(samples, [&](std::int64_t from, std::int64_t to, std::int64_t count) {
    std::copy_n(images + from, count, padded + to);
  });
}

void Patches::crop(const float* padded, std::int64_t samples, float* images) const {
  for_each_line(samples, [&](std::int64_t to, std::int64_t from, std::int64_t count) {
    std::copy_n(padded + from, count, images + to);
  });
}

}  // namespace detddp::detail
