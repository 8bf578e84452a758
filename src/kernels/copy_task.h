#pragma once

#include <c10/macros/Macros.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace detddp::detail {

/// Copies bytes that do not overlap.
struct CopyTask {
  /// The most that a GPU's thread loads at once.
  static constexpr std::uint64_t kItemBytes = 16;

  std::uint64_t items() const { return (size + kItemBytes - 1) / kItemBytes; }

  C10_HOST_DEVICE void operator()(std::uint64_t item) const {
    const std::uint64_t begin = item * kItemBytes;
    const auto addresses =
        reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to);
    if (begin + kItemBytes <= size && addresses % kItemBytes == 0) {
      copy_aligned(from + begin, to + begin);
      return;
    }
    for (std::uint64_t byte = begin; byte < size && byte < begin + kItemBytes; ++byte) {
      to[byte] = from[byte];
    }
  }

  C10_HOST_DEVICE static void copy_aligned(const std::byte* source, std::byte* target) {
#ifdef __CUDA_ARCH__
    *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(source);
#else
    std::memcpy(target, source, kItemBytes);
#endif
  }

  const std::byte* from;
  std::byte* to;
  std::uint64_t size;
};

}  // namespace detddp::detail
