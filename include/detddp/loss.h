#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

namespace detddp {

/// A shard's loss together with the number of items behind it, such as tokens that are not
/// padding, or their total weight. The gradient is that of total loss over total count. A shard
/// with a count of 0 adds nothing, whatever its value.
struct Loss {
  /// `value` is the sum over `count` items.
  template <typename Count>
  static Loss sum(at::Tensor value, Count count) {
    return {std::move(value), static_cast<double>(count), false};
  }
  /// `value` is the mean over `count` items.
  template <typename Count>
  static Loss mean(at::Tensor value, Count count) {
    return {std::move(value), static_cast<double>(count), true};
  }

  at::Tensor value;
  double count = 0;
  bool is_mean = false;
};

}  // namespace detddp
