#include "trace/hasher.h"

#include <torch/nn/module.h>

#include <iomanip>

#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {

Hasher& Hasher::bytes(std::span<const std::byte> bytes) {
  XXH3_128bits_update(&state_, bytes.data(), bytes.size());
  return *this;
}

Hasher& Hasher::integer(std::int64_t value) { return bytes(std::as_bytes(std::span(&value, 1))); }

Hasher& Hasher::text(std::string_view value) {
  return integer(std::ssize(value)).bytes(std::as_bytes(std::span(value)));
}

Hasher& Hasher::tensor(const at::Tensor& value) {
  if (!value.defined()) {
    return text("undefined");
  }
  text(value.is_sparse() ? "sparse" : c10::toString(value.scalar_type())).integer(value.dim());
  for (const std::int64_t size : value.sizes()) {
    integer(size);
  }
  if (value.is_sparse()) {
    return tensor(value._indices()).tensor(value._values());
  }
  const at::Tensor dense = row_major(value);
  return bytes(elements<const std::byte>(dense));
}

Hasher& Hasher::module(const torch::nn::Module& value) {
  for (const auto& tensors : {value.named_parameters(), value.named_buffers()}) {
    for (const auto& named : tensors) {
      text(named.key()).tensor(named.value());
    }
  }
  return *this;
}

std::string Hasher::hex() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(&state_);
  return concat(std::hex, std::setfill('0'), std::setw(16), hash.high64, std::setw(16), hash.low64);
}

}  // namespace detddp::detail
