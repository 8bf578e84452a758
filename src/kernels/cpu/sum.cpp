// Walks the tree once for each block of elements, so that inner sums never leave the first-level
// cache, and each operand is read once.

#include "kernels/cpu/sum.h"

#include <algorithm>
#include <array>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sum.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace detddp::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kBlock = 256;
constexpr std::size_t kMaxDepth = 16;

template <typename T>
void add(const T* left, const T* right, std::size_t count, T* out) {
  const hn::ScalableTag<T> d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    hn::StoreU(hn::Add(hn::LoadU(d, left + i), hn::LoadU(d, right + i)), d, out + i);
  }
  for (; i < count; ++i) {
    out[i] = left[i] + right[i];
  }
}

// Returns where the block's sum is: in `out`, or in the operand if there is only one.
template <typename T>
const T* sum_block(std::span<const Operand> operands, std::size_t first, std::size_t count, T* out,
                   T* scratch) {
  if (operands.size() == 1) {
    return reinterpret_cast<const T*>(operands.front().value) + first;
  }
  const std::size_t split = left_count(operands);
  T* deeper = scratch + (2 * kBlock);
  const T* left = sum_block(operands.first(split), first, count, scratch, deeper);
  const T* right = sum_block(operands.subspan(split), first, count, scratch + kBlock, deeper);
  add(left, right, count, out);
  return out;
}

template <typename T>
void sum_as(std::span<const Operand> operands, std::size_t count, std::byte* out) {
  HWY_ALIGN std::array<T, 2 * kMaxDepth * kBlock> scratch;
  // Two operands need no scratch, and so no blocks.
  const std::size_t block = operands.size() == 2 ? count : kBlock;
  for (std::size_t first = 0; first < count; first += block) {
    sum_block(operands, first, std::min(block, count - first), reinterpret_cast<T*>(out) + first,
              scratch.data());
  }
}

void sum_many(SumType type, std::span<const Operand> operands, std::size_t count, std::byte* out) {
  switch (type) {
    case SumType::Float32:
      sum_as<float>(operands, count, out);
      break;
    case SumType::Float64:
      sum_as<double>(operands, count, out);
      break;
    case SumType::Int64:  // Unsigned, so that overflow wraps.
      sum_as<std::uint64_t>(operands, count, out);
      break;
  }
}

}  // namespace
}  // namespace detddp::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace detddp::detail {

HWY_EXPORT(sum_many);

void sum_in_order(SumType type, std::span<const Operand> operands, std::int64_t count,
                  std::byte* out) {
  if (operands.size() > 1) {
    HWY_DYNAMIC_DISPATCH(sum_many)(type, operands, count, out);
  } else if (count > 0 && operands.front().value != out) {
    std::memcpy(out, operands.front().value, count * size_of(type));
  }
}

}  // namespace detddp::detail
#endif
