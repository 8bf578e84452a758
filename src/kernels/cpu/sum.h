#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/tree.h"

namespace detddp::detail {

/// The types that sums are taken in.
enum class SumType : std::uint8_t { Float32, Float64, Int64 };

constexpr std::int64_t size_of(SumType type) { return type == SumType::Float32 ? 4 : 8; }

using Operand = Partial<const std::byte*>;

/// Sums `count` numbers of each of one or more operands in rank order, element by element and in
/// the tree's order. `out` may be one of the operands, but no other overlap is allowed.
void sum_in_order(SumType type, std::span<const Operand> operands, std::int64_t count,
                  std::byte* out);

}  // namespace detddp::detail
