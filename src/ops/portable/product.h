#pragma once

// LibTorch's matrix products on the fixed-order kernel. Half precision is computed in float32 and
// rounded once.

#include <ATen/core/Tensor.h>

namespace detddp::detail {

/// Whether it is a dense CPU tensor of float32, float16 or bfloat16.
bool computes_in_float(const at::Tensor& tensor);

/// `alpha * (left @ right) + beta * addend`, of two matrices or two batches of them.
struct Product {
  /// May be undefined.
  at::Tensor addend;
  at::Tensor left;
  at::Tensor right;
  at::Scalar beta = 1;
  at::Scalar alpha = 1;

  /// Whether these are well-formed arguments of `dims` dimensions for the kernel. Others are left
  /// to LibTorch, which computes them or says what is wrong with them.
  bool suits_kernel(std::int64_t dims) const;
  at::Tensor compute() const;
};

}  // namespace detddp::detail
