#include "device/foreach.h"

#include <algorithm>

#include "support/dense.h"

namespace detddp::detail {
namespace {

bool is_plain_copy(const TensorCopy& copy, c10::Device device) {
  const auto& [from, to] = copy;
  return from.device() == device && to.device() == device && from.dtype() == to.dtype() &&
         from.sizes() == to.sizes() && same_strides(from, to) &&
         to.is_non_overlapping_and_dense() && from.is_conj() == to.is_conj() &&
         from.is_neg() == to.is_neg() && !from._is_zerotensor();
}

}  // namespace

void copy_tensors(std::span<const TensorCopy> copies) {
  if (copies.empty()) {
    return;
  }
  const c10::Device device = copies.front().to.device();
  std::vector<std::span<const std::byte>> targets;
  std::ranges::transform(copies, std::back_inserter(targets),
                         [](const TensorCopy& copy) { return memory_of(copy.to); });
  const bool in_turn = any_overlap(std::move(targets));
  std::vector<CopyTask> tasks;
  for (const TensorCopy& copy : copies) {
    if (in_turn || !is_plain_copy(copy, device)) {
      copy.to.variable_data().copy_(copy.from.variable_data());
    } else {
      tasks.push_back(
          {memory_of(copy.from).data(), elements<std::byte>(copy.to).data(), copy.to.nbytes()});
    }
  }
  run_tasks(device, tasks);
}

}  // namespace detddp::detail
