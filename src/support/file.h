#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

namespace detddp::detail {

/// An open file, for what streams cannot do: lock, sync, and say why a call failed.
/// Each function throws `Error` with the path and the system's reason.
class File {
 public:
  /// `flags` are those of open(2).
  File(std::filesystem::path path, int flags);
  /// Takes over an open descriptor. `name` is for messages.
  File(int descriptor, const char* name) : path_(name), descriptor_(descriptor) {}
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  /// Throws unless it is a regular file.
  std::uint64_t size() const;

  /// Fills all of `bytes`.
  void read(std::span<std::byte> bytes) const;
  void write(std::span<const std::byte> bytes) const;
  void seek(std::uint64_t offset) const;
  void truncate() const;
  void sync() const;

  /// Returns false if another process holds the lock, or the path now names another file.
  bool try_lock() const;

 private:
  [[noreturn]] void fail_to(const char* verb) const;

  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace detddp::detail
