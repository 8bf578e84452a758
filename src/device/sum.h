#pragma once

#include <c10/core/Device.h>

#include "kernels/cpu/sum.h"

namespace detddp::detail {

/// `sum_in_order` of memory on any device. On a GPU it is queued on the current stream.
void sum_on(c10::Device device, SumType type, std::span<const Operand> operands, std::int64_t count,
            std::byte* out);

}  // namespace detddp::detail
