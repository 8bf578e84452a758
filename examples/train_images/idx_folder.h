#pragma once

// Finds the files of MNIST and its relatives, as they are distributed and as loaders unpack them.

#include <array>
#include <filesystem>
#include <string>

namespace examples {

struct IdxFiles {
  /// What their names start with, such as "emnist-letters". Empty for MNIST's own.
  std::string set;
  /// Of the training split, and of the test split.
  std::array<std::filesystem::path, 2> images;
  std::array<std::filesystem::path, 2> labels;
};

/// `path` is a folder. If that holds several sets, as EMNIST's does, it is FOLDER/SET. Throws
/// `std::runtime_error` unless it has the four files of one.
IdxFiles find_idx_files(const std::filesystem::path& path);

}  // namespace examples
