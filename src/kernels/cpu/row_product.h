#pragma once

#include "kernels/cpu/matrix.h"

namespace detddp::detail {

/// The chains of product.h for a left matrix of one row, which go on from the values in `out`. Each
/// number of `right` is used once, so it is read where it lies. One of its strides is 1.
void multiply_row(const Matrix<const float>& row, const Matrix<const float>& right, float* out);

}  // namespace detddp::detail
