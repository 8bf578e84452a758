#pragma once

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

/// A matrix whose rows and columns each have an offset of their own, as a convolution's patches do.
template <typename T>
struct IndexedMatrix {
  T* data;
  std::int64_t rows;
  std::int64_t columns;
  const std::int64_t* row_offsets;
  /// They increase.
  const std::int64_t* column_offsets;

  T& at(std::int64_t row, std::int64_t column) const {
    return data[row_offsets[row] + column_offsets[column]];
  }
  IndexedMatrix block(std::int64_t row, std::int64_t column, std::int64_t height,
                      std::int64_t width) const {
    return {data, height, width, row_offsets + row, column_offsets + column};
  }
  IndexedMatrix transposed() const { return {data, columns, rows, column_offsets, row_offsets}; }
  bool is_consecutive(std::int64_t column, std::int64_t width) const {
    return column_offsets[column + width - 1] - column_offsets[column] == width - 1;
  }
};

}  // namespace detddp::detail
