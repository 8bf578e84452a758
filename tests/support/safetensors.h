#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

#include "support/json.h"

namespace detddp::test {

using NamedTensors = std::map<std::string, at::Tensor>;

/// The bytes of an ordinary safetensors file, made without the library's writer.
inline std::string safetensors_bytes(const NamedTensors& tensors,
                                     const detail::Json& metadata = {{"format", "pt"}}) {
  const std::map<at::ScalarType, const char*> names = {
      {at::kFloat, "F32"}, {at::kBFloat16, "BF16"}, {at::kLong, "I64"}};
  detail::Json header = {{"__metadata__", metadata}};
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", names.at(tensor.scalar_type())},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {data.size(), data.size() + tensor.nbytes()}}};
    data.append(static_cast<const char*>(tensor.contiguous().data_ptr()), tensor.nbytes());
  }
  const std::string text = header.dump();
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text + data;
}

}  // namespace detddp::test
