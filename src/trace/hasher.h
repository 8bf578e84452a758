#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "support/hash.h"

namespace torch::nn {
class Module;
}

namespace detddp::detail {

/// XXH3-128 over a sequence of values. See docs/formats.md for the bytes that each adds.
class Hasher {
 public:
  Hasher() { XXH3_128bits_reset(&state_); }

  Hasher& bytes(std::span<const std::byte> bytes);
  Hasher& integer(std::int64_t value);
  Hasher& text(std::string_view value);
  /// Dense, sparse or undefined. Strides do not count.
  Hasher& tensor(const at::Tensor& value);
  /// Its named parameters and buffers.
  Hasher& module(const torch::nn::Module& value);

  /// 32 hex digits.
  std::string hex() const;

 private:
  XXH3_state_t state_{};
};

}  // namespace detddp::detail
