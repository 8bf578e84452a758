#pragma once

#include <detddp/job.h>

#include <optional>

#include "runtime/tf32.h"

namespace detddp::detail {

/// While it lives, LibTorch's process-wide settings are the deterministic ones.
class TorchSettings {
 public:
  /// With `fill_empty`, new tensors start with fixed bytes, so that they can be compared too.
  TorchSettings(const JobOptions& options, bool fill_empty);
  ~TorchSettings();
  TorchSettings(const TorchSettings&) = delete;
  TorchSettings& operator=(const TorchSettings&) = delete;

 private:
  struct Values {
    bool deterministic = true;
    bool warn_only = false;
    // Filling `empty` tensors with NaN costs up to a sixth of a small model's step.
    bool fill_empty = false;
    bool deterministic_onednn = true;
    bool deterministic_cudnn = true;
    bool benchmark_cudnn = false;
    int threads = 1;
  };

  static Values read();
  static void write(const Values& values);

  Values outer_;
  bool outer_dynamic_;
  /// On GPUs only.
  std::optional<Tf32Guard> tf32_;
};

}  // namespace detddp::detail
