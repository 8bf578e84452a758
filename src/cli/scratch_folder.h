#pragma once

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <system_error>

#include "support/error.h"

namespace detddp::cli {

/// A private temporary folder, removed with this object.
class ScratchFolder {
 public:
  ScratchFolder() : ScratchFolder(std::filesystem::temp_directory_path()) {}
  explicit ScratchFolder(const std::filesystem::path& parent) {
    std::string name = std::filesystem::absolute(parent) / "detddp-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) {
      detail::fail("cannot make the folder ", name, ": ", std::generic_category().message(errno),
                   "; set TMPDIR to a writable one");
    }
    path_ = name;
  }
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace detddp::cli
