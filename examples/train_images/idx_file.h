#pragma once

// MNIST's file format: a big-endian header with the shape, then one byte for each value.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>

namespace examples {

inline constexpr std::int64_t kMaxIdxBytes = std::int64_t{2} << 30;

/// Reads a plain or gzipped IDX file of `dims` dimensions, whatever its name says. Throws
/// `std::runtime_error`, naming the file and its fault, if it is anything else.
at::Tensor read_idx(const std::filesystem::path& path, int dims);

}  // namespace examples
