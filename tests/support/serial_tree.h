#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace detddp::test {

/// The summation tree, straight from its definition and with LibTorch's addition. Undefined
/// values are missing.
inline at::Tensor serial_tree(at::TensorList values) {
  if (values.size() == 1) {
    const at::Tensor& value = values.front();
    return value.defined() && value.element_size() == 2 ? value.to(at::kFloat) : value;
  }
  std::size_t half = 1;
  while (2 * half < values.size()) {
    half *= 2;
  }
  const at::Tensor left = serial_tree(values.slice(0, half));
  const at::Tensor right = serial_tree(values.slice(half));
  if (!left.defined() || !right.defined()) {
    return left.defined() ? left : right;
  }
  return left + right;
}

}  // namespace detddp::test
