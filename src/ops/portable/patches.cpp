#include "ops/portable/patches.h"

#include <algorithm>

namespace detddp::detail {
namespace {

// The kernel positions along one axis that fall inside the input, from one output position.
struct Taps {
  Taps(const Axis& axis, std::int64_t position) : origin((position * axis.stride) - axis.padding) {
    while (inside.begin < axis.kernel && origin + (inside.begin * axis.dilation) < 0) {
      ++inside.begin;
    }
    inside.end = axis.kernel;
    while (!inside.empty() && origin + ((inside.end - 1) * axis.dilation) >= axis.input) {
      --inside.end;
    }
  }

  std::int64_t origin;
  Range inside;
};

// Calls `visit(offset in the matrix, offset in the image, count)` for each run of one row's numbers
// that is consecutive in both, in order.
template <typename Visit>
void for_each_run(const Patches& patches, const std::array<std::int64_t, 4>& position,
                  std::int64_t first_column, std::int64_t first_channel, const Visit& visit) {
  const auto& [z_axis, y_axis, x_axis] = patches.axes;
  const Taps z_taps(z_axis, position[1]);
  const Taps y_taps(y_axis, position[2]);
  const Taps x_taps(x_axis, position[3]);
  const std::int64_t width = patches.channels / patches.groups;
  const std::int64_t joined =
      patches.groups == 1 && x_axis.dilation == 1 ? x_taps.inside.size() : 1;
  for (std::int64_t z = z_taps.inside.begin; z < z_taps.inside.end; ++z) {
    const std::int64_t plane = (position[0] * z_axis.input) + z_taps.origin + (z * z_axis.dilation);
    for (std::int64_t y = y_taps.inside.begin; y < y_taps.inside.end; ++y) {
      const std::int64_t line = (plane * y_axis.input) + y_taps.origin + (y * y_axis.dilation);
      for (std::int64_t x = x_taps.inside.begin; x < x_taps.inside.end; x += joined) {
        const std::int64_t pixel = (line * x_axis.input) + x_taps.origin + (x * x_axis.dilation);
        const std::int64_t tap = (((z * y_axis.kernel) + y) * x_axis.kernel) + x;
        visit(first_column + (tap * width), (pixel * patches.channels) + first_channel,
              joined * width);
      }
    }
  }
}

template <typename Visit>
void for_each_run(const Patches& patches, std::int64_t group, Range rows, const Visit& visit) {
  // The sample, then the output position along each axis.
  std::array<std::int64_t, 4> position{rows.begin};
  for (std::size_t axis = 3; axis > 0; --axis) {
    position[axis] = position[0] % patches.axes[axis - 1].output;
    position[0] /= patches.axes[axis - 1].output;
  }
  const std::int64_t columns = patches.columns();
  const std::int64_t first_channel = group * (patches.channels / patches.groups);
  for (std::int64_t row = 0; row < rows.size(); ++row) {
    for_each_run(patches, position, row * columns, first_channel, visit);
    std::size_t axis = 3;
    for (; axis > 0 && ++position[axis] == patches.axes[axis - 1].output; --axis) {
      position[axis] = 0;
    }
    position[0] += axis == 0 ? 1 : 0;
  }
}

}  // namespace

void Patches::gather(const float* image, std::int64_t group, Range rows, float* matrix) const {
  std::int64_t written = 0;
  for_each_run(*this, group, rows, [&](std::int64_t to, std::int64_t from, std::int64_t count) {
    std::fill(matrix + written, matrix + to, 0.0F);
    std::copy_n(image + from, count, matrix + to);
    written = to + count;
  });
  std::fill(matrix + written, matrix + (rows.size() * columns()), 0.0F);
}

void Patches::scatter_add(const float* matrix, std::int64_t group, Range rows, float* image) const {
  for_each_run(*this, group, rows, [&](std::int64_t from, std::int64_t to, std::int64_t count) {
    for (std::int64_t i = 0; i < count; ++i) {
      image[to + i] += matrix[from + i];
    }
  });
}

}  // namespace detddp::detail
