#pragma once

#include <filesystem>

namespace detddp::cli {

/// Moves this process, which must have one thread, into a mount namespace in which only `writable`
/// reaches the disk. Changes to other folders are kept in memory, or refused where that cannot be
/// done. Returns false if the system does not allow it.
bool enter_overlay(const std::filesystem::path& writable);

/// A file that exists in that namespace only, if at all.
inline std::filesystem::path overlay_mark(const std::filesystem::path& writable) {
  return writable.string() + ".overlay";
}

}  // namespace detddp::cli
