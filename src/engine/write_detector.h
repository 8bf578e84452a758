#pragma once

// Finds out whether anything may have written to a tensor between two steps, without reading it.
//
// Version counters miss a write through `data()`, which is how LibTorch's SGD steps. So between
// steps the storage is marked copy-on-write, with no second owner. The first request for a
// writable pointer, from any operator or kernel, removes the mark and copies nothing.

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace detddp::detail {

/// Has another value after each such request or bump of the version, and for an unmarked tensor.
std::uint64_t count_writes(const at::Tensor& tensor);

void watch_writes(const at::Tensor& tensor);
/// Before several threads use the tensor, which would race to remove the mark.
void stop_watching_writes(const at::Tensor& tensor);

}  // namespace detddp::detail
