#pragma once

#include <ATen/core/Tensor.h>

#include "support/lazy.h"

namespace detddp::detail {

/// A float64 scalar on the CPU, which gets its value when an operator, such as `item`, first uses
/// it. Until then its memory holds NaN.
at::Tensor lazy_scalar(Lazy<double> value);

}  // namespace detddp::detail
