#include "device/sum.h"

#include <ATen/ops/empty.h>

#include "device/accelerator.h"

namespace detddp::detail {
namespace {

template <typename T>
void add_in_postfix(std::span<const Operand> operands, SumKernel<T>& kernel) {
  if (operands.size() == 1) {
    kernel.operands.at(kernel.operand_count++) = reinterpret_cast<const T*>(operands.front().value);
    return;
  }
  const std::size_t split = left_count(operands);
  add_in_postfix(operands.first(split), kernel);
  add_in_postfix(operands.subspan(split), kernel);
  ++kernel.additions.at(kernel.operand_count - 1);
}

template <typename T>
void sum_on_gpu(c10::Device device, std::span<const Operand> operands, std::int64_t count,
                std::byte* out) {
  if (operands.size() <= kMaxSumOperands) {
    SumKernel<T> kernel{.out = reinterpret_cast<T*>(out),
                        .count = static_cast<std::uint64_t>(count)};
    add_in_postfix(operands, kernel);
    accelerator()->launch(device, kernel);
    return;
  }
  // `out` may be an operand of either half, so neither half's sum can go there.
  const at::Tensor halves =
      at::empty({2, count * std::int64_t{sizeof(T)}}, at::device(device).dtype(at::kByte));
  auto* left = static_cast<std::byte*>(halves.data_ptr());
  std::byte* right = left + halves.stride(0);
  sum_on_gpu<T>(device, operands.first(left_count(operands)), count, left);
  sum_on_gpu<T>(device, operands.subspan(left_count(operands)), count, right);
  sum_on_gpu<T>(device, std::array<Operand, 2>{{{0, left}, {1, right}}}, count, out);
}

}  // namespace

void sum_on(c10::Device device, SumType type, std::span<const Operand> operands, std::int64_t count,
            std::byte* out) {
  if (device.is_cpu()) {
    sum_in_order(type, operands, count, out);
  } else if (count == 0) {
    return;
  } else if (type == SumType::Float32) {
    sum_on_gpu<float>(device, operands, count, out);
  } else if (type == SumType::Float64) {
    sum_on_gpu<double>(device, operands, count, out);
  } else {
    sum_on_gpu<std::uint64_t>(device, operands, count, out);
  }
}

}  // namespace detddp::detail
