#pragma once

// MNIST's file format: a big-endian header with the shape, then the values.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>

namespace examples {

inline constexpr std::int64_t kMaxIdxBytes = std::int64_t{2} << 30;
inline constexpr std::int64_t kMaxLabel = 65535;

/// These read a plain or gzipped IDX file, whatever its name says. They throw
/// `std::runtime_error`, naming the file and its fault, if it is anything else.
at::Tensor read_idx_images(const std::filesystem::path& path);
/// As int64. They may be bytes or wider integers. Of a table, as QMNIST has, it takes the first
/// column.
at::Tensor read_idx_labels(const std::filesystem::path& path);

}  // namespace examples
