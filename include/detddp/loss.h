#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

namespace detddp {

/// A shard's loss together with the number of items behind it, such as tokens that are not
/// padding. The gradient is that of total loss over total count. A count of 0 adds nothing.
struct Loss {
  /// `value` is the sum over `count` items.
  static Loss sum(at::Tensor value, std::int64_t count) { return {std::move(value), count, false}; }
  /// `value` is the mean over `count` items.
  static Loss mean(at::Tensor value, std::int64_t count) { return {std::move(value), count, true}; }

  at::Tensor value;
  std::int64_t count = 0;
  bool is_mean = false;
};

}  // namespace detddp
