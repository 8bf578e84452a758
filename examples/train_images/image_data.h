#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace examples {

struct LabelledImages {
  /// Bytes, [samples, height, width].
  at::Tensor images;
  /// int64, [samples].
  at::Tensor labels;
};

struct ImageData {
  /// Where it came from, for the user.
  std::string source;
  LabelledImages train;
  LabelledImages test;
  std::int64_t classes = 0;
};

/// The four MNIST-format files in `folder`. Throws `std::runtime_error`, naming the cause, if one
/// is missing or damaged, or they do not belong together.
ImageData read_image_data(const std::filesystem::path& folder);

/// Ten classes of noisy patterns, the same on every run.
ImageData generate_image_data();

/// What `--data` asks for: a folder, "generated", or by default Fashion-MNIST if it is installed.
ImageData load_image_data(const std::optional<std::string>& wanted);

}  // namespace examples
