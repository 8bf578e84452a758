#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "support/file.h"

namespace detddp::cli {

/// Keeps the processes that enter it from changing any file outside one folder.
class Sandbox {
 public:
  enum class Kind : std::uint8_t {
    /// They see their own changes, which end with the sandbox. It needs mount namespaces.
    Overlay,
    /// Their attempts fail. It needs Landlock.
    ReadOnly,
    None,
  };

  /// Without a kind, the first of the two that this system allows. Throws `Error` if it allows
  /// none.
  Sandbox(std::filesystem::path writable, std::optional<Kind> kind);

  Kind kind() const { return kind_; }
  const std::filesystem::path& writable() const { return writable_; }

  /// For a new process, before it runs its program. Returns false, with `errno` set, if it failed.
  bool enter() const;

 private:
  bool make_overlay();
  bool make_read_only();

  std::filesystem::path writable_;
  std::filesystem::path working_folder_ = std::filesystem::current_path();
  Kind kind_ = Kind::None;
  /// Namespaces live for as long as these are open. There is one of users only if mounts needed it.
  std::optional<detail::File> users_;
  std::optional<detail::File> mounts_;
  std::optional<detail::File> ruleset_;
};

}  // namespace detddp::cli
