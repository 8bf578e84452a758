#pragma once

#include <detddp/random_scope.h>
#include <torch/torch.h>

#include <string>

#include "support/programs.h"

namespace detddp::test {

inline std::string idx_bytes(const at::Tensor& values) {
  std::string bytes{0, 0, 8, static_cast<char>(values.dim())};
  for (const std::int64_t size : values.sizes()) {
    for (const int shift : {24, 16, 8, 0}) {
      bytes.push_back(static_cast<char>(size >> shift));
    }
  }
  return bytes.append(static_cast<const char*>(values.data_ptr()), values.nbytes());
}

/// A folder with a tiny data set in MNIST's four files.
struct ImageFiles : ScratchFolder {
  ImageFiles() {
    const RandomScope scope(StreamKey{});
    for (const auto& [split, size] : {std::pair<std::string, int>{"train", 203}, {"t10k", 31}}) {
      write_file(path() / (split + "-images-idx3-ubyte"),
                 idx_bytes(torch::randint(256, {size, 8, 10}, torch::kByte)));
      write_file(path() / (split + "-labels-idx1-ubyte"),
                 idx_bytes(torch::randint(4, {size}, torch::kByte)));
    }
  }
};

}  // namespace detddp::test
