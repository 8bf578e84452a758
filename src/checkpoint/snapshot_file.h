#pragma once

// A checkpoint on disk: a safetensors file with a format number and a checksum in its metadata.

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>

namespace detddp::detail {

struct Snapshot {
  std::map<std::string, std::string> values;
  /// Dense.
  std::map<std::string, at::Tensor> tensors;
};

/// Writes beside the file, syncs, and renames. It copies at most `kChunkBytes` at a time.
void write_snapshot(const std::filesystem::path& path, const Snapshot& snapshot);

/// Throws `Error` with the cause if `write_snapshot` could not make the file. Leaves nothing
/// behind.
void check_writable(const std::filesystem::path& path);

/// Throws `Error` with the cause if the file is truncated, altered, foreign or of a newer format.
Snapshot read_snapshot(const std::filesystem::path& path);

}  // namespace detddp::detail
