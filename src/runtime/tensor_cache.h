#pragma once

#include <cstdint>

namespace detddp::detail {

/// While it lives, the memory of large CPU tensors is kept for the next ones of about their size.
///
/// The C library hands such blocks back to the system, so every step would fault its activations
/// in again, which takes up to two fifths of a small CNN's time.
class TensorCache {
 public:
  /// Keeps at most `limit` idle bytes. With 0, or under an allocator of the user's that cannot
  /// hand out bare pointers, it does nothing.
  explicit TensorCache(std::int64_t limit);
  ~TensorCache();
  TensorCache(const TensorCache&) = delete;
  TensorCache& operator=(const TensorCache&) = delete;

  static std::int64_t idle_bytes();
};

}  // namespace detddp::detail
