#pragma once

// A checkpoint on disk: a safetensors file with a format number and a checksum in its metadata.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace detddp::detail {

inline constexpr std::uint64_t kMaxHeaderBytes = std::uint64_t{64} << 20;
inline constexpr std::uint64_t kMaxCheckpointBytes = std::uint64_t{1} << 40;

struct Snapshot {
  std::map<std::string, std::string> values;
  /// Dense.
  std::map<std::string, at::Tensor> tensors;
};

/// Writes beside the file, syncs, and renames. Only a tensor that is not row-major is copied.
void write_snapshot(const std::filesystem::path& path, const Snapshot& snapshot);

/// Throws `Error` with the cause if the file is truncated, altered, foreign or of a newer format.
Snapshot read_snapshot(const std::filesystem::path& path);

}  // namespace detddp::detail
