#pragma once

// Views of a tensor's memory, for kernels that work on flat arrays.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <span>
#include <vector>

namespace detddp::detail {

/// The elements in memory order. The tensor is non-overlapping and dense.
template <typename T>
std::span<T> elements(const at::Tensor& tensor) {
  return {static_cast<T*>(tensor.data_ptr()), tensor.nbytes() / sizeof(T)};
}

/// From a strided tensor's first element to its last, on its device.
inline std::span<const std::byte> memory_of(const at::Tensor& tensor) {
  return {static_cast<const std::byte*>(tensor.const_data_ptr()),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

inline bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  return !a.empty() && !b.empty() && std::less()(a.data(), b.data() + b.size()) &&
         std::less()(b.data(), a.data() + a.size());
}

inline bool any_overlap(std::vector<std::span<const std::byte>> memories) {
  std::erase_if(memories, [](const auto& memory) { return memory.empty(); });
  std::ranges::sort(memories, {}, [](const auto& memory) { return memory.data(); });
  return std::ranges::adjacent_find(memories, overlap) != memories.end();
}

/// Whether equal indices of two tensors of one shape lie at equal offsets.
inline bool same_strides(const at::Tensor& a, const at::Tensor& b) {
  for (std::int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) {
      return false;
    }
  }
  return true;
}

/// The tensor's values in row-major order in host memory, copied only if they are not already.
inline at::Tensor row_major(const at::Tensor& tensor) {
  return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
}

/// Whether two tensors have the same dtype, shape and bytes.
inline bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (a.scalar_type() != b.scalar_type() || a.sizes() != b.sizes()) {
    return false;
  }
  const auto equal = [](const at::Tensor& x, const at::Tensor& y) {
    return x.numel() == 0 || std::memcmp(x.const_data_ptr(), y.const_data_ptr(), x.nbytes()) == 0;
  };
  return a.is_contiguous() && b.is_contiguous() ? equal(a, b) : equal(row_major(a), row_major(b));
}

}  // namespace detddp::detail
