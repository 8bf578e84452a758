#pragma once

#include <c10/core/Device.h>

#include "kernels/cpu/sum.h"

namespace detddp::detail {

/// `sum_in_order` of memory on any device. On a GPU it is queued on the current stream.
void sum_on(c10::Device device, SumType type, std::span<const Operand> operands, std::int64_t count,
            std::byte* out);

inline void copy_on(c10::Device device, SumType type, const std::byte* from, std::int64_t count,
                    std::byte* to) {
  const Operand only{0, from};
  sum_on(device, type, {&only, 1}, count, to);
}

}  // namespace detddp::detail
