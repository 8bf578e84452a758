#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "support/dense.h"

namespace detddp::detail {

/// What the training loop has done with one parameter, as seen at each backward pass. A checkpoint
/// learns from it whether the run depends on the parameter's `.grad` and on its frozen flag.
struct ParameterHistory {
  /// Changes when the parameter is written, or nearly always. LibTorch's SGD writes through
  /// `data()`, which no version counter sees, so on the CPU the last bytes count too.
  static std::uint64_t version_of(const at::Tensor& parameter) {
    std::uint64_t last_bytes = 0;
    if (parameter.is_cpu() && parameter.numel() > 0) {
      const auto memory = memory_of(parameter);
      const std::size_t size = std::min(memory.size(), sizeof(last_bytes));
      std::memcpy(&last_bytes, memory.last(size).data(), size);
    }
    return std::rotl(last_bytes, 24) + (parameter.is_inference() ? 0 : parameter._version());
  }

  /// Before a gradient is added to `.grad`, or would be.
  void note_backward(const at::Tensor& parameter, bool gets_gradient) {
    if (is_stepped(parameter)) {
      was_ever_stepped = true;
      (parameter.grad().defined() ? keeps_gradient : drops_gradient) = true;
    }
    version = version_of(parameter);
    toggled = is_toggled(parameter);
    trainable = parameter.requires_grad();
    had_gradient |= gets_gradient;
  }

  /// Whether it was written since the last backward pass, as by an optimizer.
  bool is_stepped(const at::Tensor& parameter) const {
    return version && *version != version_of(parameter);
  }
  /// Whether it was ever frozen or unfrozen after the first backward pass, or after it was added to
  /// a checkpoint.
  bool is_toggled(const at::Tensor& parameter) const {
    return toggled || (trainable && *trainable != parameter.requires_grad());
  }
  /// False if a step has used `.grad`, and the loop always sets it to none before the next backward
  /// pass.
  bool needs_gradient(const at::Tensor& parameter) const {
    return parameter.grad().defined() &&
           (keeps_gradient || !drops_gradient || !is_stepped(parameter));
  }

  /// At the last backward pass.
  std::optional<std::uint64_t> version;
  std::optional<bool> trainable;
  bool toggled = false;
  /// Whether some backward pass after a write found no `.grad`, and whether one found one. Both
  /// hold for a loop that clamps weights while it accumulates.
  bool drops_gradient = false;
  bool keeps_gradient = false;
  bool had_gradient = false;
  bool was_ever_stepped = false;
};

}  // namespace detddp::detail
