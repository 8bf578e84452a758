#pragma once

#include <ATen/core/Tensor.h>

#include <type_traits>
#include <utility>

namespace detddp {

/// A shard's loss together with the number of items behind it, such as tokens that are not
/// padding, or their total weight. The gradient is that of total loss over total count. A shard
/// with a count of 0 adds nothing, whatever its value. A count is any number, or a tensor of one,
/// for which the host waits if it is on a GPU.
struct Loss {
  /// `value` is the sum over `count` items.
  template <typename Count>
  static Loss sum(at::Tensor value, const Count& count) {
    return {std::move(value), number(count), false};
  }
  /// `value` is the mean over `count` items.
  template <typename Count>
  static Loss mean(at::Tensor value, const Count& count) {
    return {std::move(value), number(count), true};
  }

  at::Tensor value;
  double count = 0;
  bool is_mean = false;

 private:
  template <typename Count>
  static double number(const Count& count) {
    if constexpr (std::is_same_v<Count, at::Tensor>) {
      return count.template item<double>();
    } else {
      return static_cast<double>(count);
    }
  }
};

}  // namespace detddp
