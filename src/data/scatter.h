#pragma once

#include <detddp/batch.h>

#include "runtime/runtime.h"

namespace detddp::detail {

/// `scatter` of a stock batch. Every process calls it.
Batch<torch::data::Example<>> scatter_example(Runtime& job, const torch::data::Example<>& whole);

}  // namespace detddp::detail
