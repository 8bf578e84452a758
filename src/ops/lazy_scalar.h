#pragma once

#include <ATen/core/Tensor.h>

#include "support/lazy.h"

namespace detddp::detail {

/// A float64 scalar on the CPU, which gets its value when it is first used.
at::Tensor lazy_scalar(Lazy<double> value);

}  // namespace detddp::detail
