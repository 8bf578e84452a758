#pragma once

// Convolution in one to three dimensions as fixed-order products over patches. Half precision is
// computed in float32 and rounded once.

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <vector>

namespace detddp::detail {

/// The arguments of LibTorch's `convolution`.
struct Convolution {
  at::Tensor input;
  at::Tensor weight;
  std::vector<std::int64_t> stride;
  std::vector<std::int64_t> padding;
  std::vector<std::int64_t> dilation;
  bool transposed = false;
  std::vector<std::int64_t> output_padding;
  std::int64_t groups = 1;

  /// False for other dtypes and for empty tensors, which are left to LibTorch.
  bool suits_kernel() const;

  /// `bias` may be undefined. Throws if the arguments do not fit together.
  at::Tensor forward(const at::Tensor& bias) const;
  /// The gradients of input, weight and bias, or undefined where not `wanted`.
  std::array<at::Tensor, 3> backward(const at::Tensor& gradient, std::array<bool, 3> wanted) const;
};

}  // namespace detddp::detail
