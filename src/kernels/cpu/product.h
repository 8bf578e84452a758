#pragma once

// The float32 matrix product of level Portable. Its order of operations is a stored format:
//
//   sum = +0;  for k = 0, 1, ...:  sum = fma(left[i][k], right[k][j], sum)
//
// Each output has one such chain. Vector lanes hold different outputs, and a block of k takes up
// the sum where the one before left it, so no width, block size or alignment can change a bit.

#include <cstdint>

namespace detddp::detail {

/// Strides count elements, and may be zero.
template <typename T>
struct Matrix {
  T* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;

  T& at(std::int64_t row, std::int64_t column) const {
    return data[(row * row_stride) + (column * column_stride)];
  }
  Matrix block(std::int64_t row, std::int64_t column, std::int64_t height,
               std::int64_t width) const {
    return {&at(row, column), height, width, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

enum class ChainStart : std::uint8_t {
  Zero,
  /// Goes on from the values in `out`, so that a long product can be taken in pieces.
  Output,
};

/// `out` has a column stride of 1, and overlaps neither input. No size is zero.
void multiply(const Matrix<const float>& left, const Matrix<const float>& right,
              const Matrix<float>& out, ChainStart start);

}  // namespace detddp::detail
