#pragma once

#include <torch/nn/module.h>

#include <cstddef>
#include <optional>
#include <span>

namespace detddp::detail {

/// The `options` member of one of LibTorch's layers, or of a class derived from one.
struct LayerOptions {
  /// Nothing for other modules, and for layers whose options can hold modules or functions.
  static std::optional<LayerOptions> of(const torch::nn::Module& module);

  std::span<const std::byte> bytes;
  /// Those of the LibTorch layer around them.
  std::span<const std::byte> layer;
  /// Both modules have the type of this one.
  void (*copy)(const torch::nn::Module& from, torch::nn::Module& to);
};

}  // namespace detddp::detail
