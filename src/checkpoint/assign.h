#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>

namespace detddp::detail {

inline bool can_copy_into(const at::Tensor& tensor, const at::Tensor& value) {
  return tensor.layout() == at::kStrided && value.layout() == at::kStrided &&
         tensor.sizes() == value.sizes() && tensor.dtype() == value.dtype() &&
         at::has_internal_overlap(tensor) != at::MemOverlap::Yes;
}

/// Gives all that hold `tensor` the value, in the same memory where it fits.
inline void assign_in_place(const at::Tensor& tensor, const at::Tensor& value) {
  if (can_copy_into(tensor, value)) {
    tensor.detach().copy_(value);
  } else {
    tensor.set_data(value.to(tensor.device()));
  }
}

}  // namespace detddp::detail
