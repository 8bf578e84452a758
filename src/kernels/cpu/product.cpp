// A block of the right matrix is packed into panels that stay in the second-level cache. A few rows
// of the left one stay in the first, and a tile of outputs stays in registers.

#include "kernels/cpu/product.h"

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/product.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace detddp::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;
using Input = Matrix<const float>;
using Output = Matrix<float>;

constexpr std::int64_t kLanes = hn::MaxLanes(Tag());
// A tile's sums, one row of a panel and a broadcast number fill the 32 or 16 vector registers.
constexpr std::int64_t kTileRows = 6;
constexpr std::int64_t kTileVectors = kLanes >= 16 ? 4 : 2;
constexpr std::int64_t kPanelWidth = kTileVectors * kLanes;
constexpr std::int64_t kMaxDepth = 256;
constexpr std::int64_t kStripRows = 4 * kTileRows;
constexpr std::int64_t kPackedNumbers = kLanes >= 16 ? 1 << 17 : 1 << 15;

constexpr std::int64_t round_up(std::int64_t value, std::int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

HWY_INLINE Vector fused(Vector a, Vector b, Vector sum) {
#if HWY_NATIVE_FMA
  return hn::MulAdd(a, b, sum);
#else
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    sum = hn::InsertLane(
        sum, lane,
        std::fma(hn::ExtractLane(a, lane), hn::ExtractLane(b, lane), hn::ExtractLane(sum, lane)));
  }
  return sum;
#endif
}

HWY_INLINE void transpose_4x4(const float* from, std::int64_t from_stride, float* to,
                              std::int64_t to_stride) {
  const hn::FixedTag<float, 4> d;
  const auto a = hn::LoadU(d, from);
  const auto b = hn::LoadU(d, from + from_stride);
  const auto c = hn::LoadU(d, from + (2 * from_stride));
  const auto e = hn::LoadU(d, from + (3 * from_stride));
  const auto low_ac = hn::InterleaveLower(d, a, c);
  const auto low_be = hn::InterleaveLower(d, b, e);
  const auto high_ac = hn::InterleaveUpper(d, a, c);
  const auto high_be = hn::InterleaveUpper(d, b, e);
  hn::StoreU(hn::InterleaveLower(d, low_ac, low_be), d, to);
  hn::StoreU(hn::InterleaveUpper(d, low_ac, low_be), d, to + to_stride);
  hn::StoreU(hn::InterleaveLower(d, high_ac, high_be), d, to + (2 * to_stride));
  hn::StoreU(hn::InterleaveUpper(d, high_ac, high_be), d, to + (3 * to_stride));
}

HWY_INLINE void copy_row(const float* from, std::int64_t count, float* to) {
  std::int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    hn::StoreU(hn::LoadU(Tag(), from + done), Tag(), to + done);
  }
  if (done < count) {
    hn::StoreN(hn::LoadN(Tag(), from + done, count - done), Tag(), to + done, count - done);
  }
}

// Copies into rows that are `stride` apart.
void copy_matrix(const Input from, float* to, std::int64_t stride) {
  if (from.column_stride == 1) {
    for (std::int64_t row = 0; row < from.rows; ++row) {
      copy_row(&from.at(row, 0), from.columns, to + (row * stride));
    }
    return;
  }
  // Sixteen columns at a time, which fills whole cache lines on both sides.
  constexpr std::int64_t kBand = 16;
  const std::int64_t rows = from.row_stride == 1 ? from.rows / 4 * 4 : 0;
  const std::int64_t columns = from.columns / 4 * 4;
  for (std::int64_t band = 0; band < columns; band += kBand) {
    for (std::int64_t row = 0; row < rows; row += 4) {
      for (std::int64_t column = band; column < std::min(band + kBand, columns); column += 4) {
        transpose_4x4(&from.at(row, column), from.column_stride, to + (row * stride) + column,
                      stride);
      }
    }
  }
  for (std::int64_t row = 0; row < from.rows; ++row) {
    for (std::int64_t column = row < rows ? columns : 0; column < from.columns; ++column) {
      to[(row * stride) + column] = from.at(row, column);
    }
  }
}

// A panel's rows are whole vectors. The spare lanes are zero, since a stale denormal is slow.
void pack_panels(const Input right, float* packed) {
  const std::int64_t whole = right.columns / kPanelWidth * kPanelWidth;
  if (right.column_stride == 1) {
    for (std::int64_t row = 0; row < right.rows; ++row) {
      for (std::int64_t column = 0; column < whole; column += kPanelWidth) {
        copy_row(&right.at(row, column), kPanelWidth,
                 packed + (column * right.rows) + (row * kPanelWidth));
      }
    }
  } else {
    for (std::int64_t column = 0; column < whole; column += kPanelWidth) {
      copy_matrix(right.block(0, column, right.rows, kPanelWidth), packed + (column * right.rows),
                  kPanelWidth);
    }
  }
  if (const std::int64_t rest = right.columns - whole; rest > 0) {
    float* panel = packed + (whole * right.rows);
    std::fill_n(panel, right.rows * round_up(rest, kLanes), 0.0F);
    copy_matrix(right.block(0, whole, right.rows, rest), panel, round_up(rest, kLanes));
  }
}

template <std::int64_t kRows, std::int64_t kVectors>
void multiply_tile(const Input& left, const float* panel, const Output& out, ChainStart start) {
  const Tag d;
  const auto in_last = static_cast<std::size_t>(out.columns - ((kVectors - 1) * kLanes));
  const std::int64_t out_stride = out.row_stride;
  float* const corner = out.data;

  std::array<std::array<Vector, kVectors>, kRows> sums;
#pragma GCC unroll 8
  for (std::int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (std::int64_t v = 0; v < kVectors; ++v) {
      const float* place = corner + (i * out_stride) + (v * kLanes);
      if (start == ChainStart::Zero) {
        sums[i][v] = hn::Zero(d);
      } else {
        sums[i][v] = v + 1 < kVectors ? hn::LoadU(d, place) : hn::LoadN(d, place, in_last);
      }
    }
  }

  const std::int64_t row_stride = left.row_stride;
  const std::int64_t column_stride = left.column_stride;
  const float* column = left.data;
  for (std::int64_t k = left.columns; k > 0; --k) {
    std::array<Vector, kVectors> row;
#pragma GCC unroll 8
    for (std::int64_t v = 0; v < kVectors; ++v) {
      row[v] = hn::Load(d, panel + (v * kLanes));
    }
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < kRows; ++i) {
      const Vector factor = hn::Set(d, column[i * row_stride]);
#pragma GCC unroll 8
      for (std::int64_t v = 0; v < kVectors; ++v) {
        sums[i][v] = fused(factor, row[v], sums[i][v]);
      }
    }
    panel += kVectors * kLanes;
    column += column_stride;
  }

#pragma GCC unroll 8
  for (std::int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (std::int64_t v = 0; v < kVectors; ++v) {
      float* place = corner + (i * out_stride) + (v * kLanes);
      if (v + 1 < kVectors || in_last == kLanes) {
        hn::StoreU(sums[i][v], d, place);
      } else {
        hn::StoreN(sums[i][v], d, place, in_last);
      }
    }
  }
}

template <std::size_t... kIndex>
constexpr auto tile_table(std::index_sequence<kIndex...> /*all*/) {
  return std::array{&multiply_tile<(kIndex / kTileVectors) + 1, (kIndex % kTileVectors) + 1>...};
}

void multiply_strip(const Input& left, const float* packed, const Output& out, ChainStart start) {
  static constexpr auto kTiles = tile_table(std::make_index_sequence<kTileRows * kTileVectors>());
  for (std::int64_t column = 0; column < out.columns; column += kPanelWidth) {
    const std::int64_t width = std::min(kPanelWidth, out.columns - column);
    for (std::int64_t row = 0; row < out.rows; row += kTileRows) {
      const std::int64_t height = std::min(kTileRows, out.rows - row);
      kTiles[((height - 1) * kTileVectors) + ((width - 1) / kLanes)](
          left.block(row, 0, height, left.columns), packed + (column * left.columns),
          out.block(row, column, height, width), start);
    }
  }
}

struct Scratch {
  HWY_ALIGN std::array<float, kPackedNumbers> panels;
  HWY_ALIGN std::array<float, kMaxDepth * kStripRows> strip;
  HWY_ALIGN std::array<float, kPackedNumbers> flipped;
};

void multiply_blocks(const Input& left, const Input& right, const Output& out, ChainStart start,
                     Scratch& scratch) {
  const std::int64_t layers = round_up(left.columns, kMaxDepth) / kMaxDepth;
  const std::int64_t max_depth = round_up(left.columns, layers) / layers;
  const std::int64_t max_width = kPackedNumbers / max_depth / kPanelWidth * kPanelWidth;
  for (std::int64_t column = 0; column < out.columns; column += max_width) {
    const std::int64_t width = std::min(max_width, out.columns - column);
    for (std::int64_t k = 0; k < left.columns; k += max_depth) {
      const std::int64_t depth = std::min(max_depth, left.columns - k);
      pack_panels(right.block(k, column, depth, width), scratch.panels.data());
      for (std::int64_t row = 0; row < out.rows; row += kStripRows) {
        const std::int64_t height = std::min(kStripRows, out.rows - row);
        Input strip = left.block(row, k, height, depth);
        // Columns that lie far apart fall on few cache sets, and would be evicted between panels.
        if (strip.column_stride > 2 * kStripRows && width > kPanelWidth) {
          copy_matrix(strip.transposed(), scratch.strip.data(), kStripRows);
          strip = {scratch.strip.data(), height, depth, 1, kStripRows};
        }
        multiply_strip(strip, scratch.panels.data(), out.block(row, column, height, width),
                       k == 0 ? start : ChainStart::Output);
      }
    }
  }
}

// In rough half-cycles for each k: the tiles with their spare lanes, and packing.
std::int64_t cost(std::int64_t rows, const Input& right) {
  const std::int64_t vectors = round_up(right.columns, kLanes) / kLanes;
  return (rows * std::max<std::int64_t>(vectors, 2)) +
         (right.columns * (right.column_stride == 1 ? 1 : 3));
}

Input readable(const Output& out) {
  return {out.data, out.rows, out.columns, out.row_stride, out.column_stride};
}

// The transpose of the product of the transposes: the same chains, with the other matrix packed.
void multiply_flipped(const Input& left, const Input& right, const Output& out, ChainStart start,
                      Scratch& scratch) {
  constexpr std::int64_t kMaxRows = 256;
  for (std::int64_t row = 0; row < out.rows; row += kMaxRows) {
    const std::int64_t height = std::min(kMaxRows, out.rows - row);
    const std::int64_t max_width = kPackedNumbers / height;
    for (std::int64_t column = 0; column < out.columns; column += max_width) {
      const std::int64_t width = std::min(max_width, out.columns - column);
      const Output part = out.block(row, column, height, width);
      const Output flipped{scratch.flipped.data(), width, height, height, 1};
      if (start == ChainStart::Output) {
        copy_matrix(readable(part).transposed(), flipped.data, height);
      }
      multiply_blocks(right.block(0, column, right.rows, width).transposed(),
                      left.block(row, 0, height, left.columns).transposed(), flipped, start,
                      scratch);
      copy_matrix(readable(flipped).transposed(), part.data, part.row_stride);
    }
  }
}

void multiply_any(const Input& left, const Input& right, const Output& out, ChainStart start) {
  thread_local const auto scratch = hwy::MakeUniqueAligned<Scratch>();
  const std::int64_t flipping = 3 * out.rows * out.columns / left.columns;
  if (cost(out.columns, left.transposed()) + flipping < cost(out.rows, right)) {
    multiply_flipped(left, right, out, start, *scratch);
  } else {
    multiply_blocks(left, right, out, start, *scratch);
  }
}

}  // namespace
}  // namespace detddp::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace detddp::detail {

HWY_EXPORT(multiply_any);

void multiply(const Matrix<const float>& left, const Matrix<const float>& right,
              const Matrix<float>& out, ChainStart start) {
  HWY_DYNAMIC_DISPATCH(multiply_any)(left, right, out, start);
}

}  // namespace detddp::detail
#endif
