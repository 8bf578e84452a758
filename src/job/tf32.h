#pragma once

#include <ATen/Context.h>

#include <array>

namespace detddp::detail {

/// While it lives, cuBLAS and cuDNN use TF32 or not, whichever of LibTorch's two interfaces the
/// user has set it through. The getters of both agree with it.
class Tf32Guard {
 public:
  explicit Tf32Guard(bool on);
  ~Tf32Guard();
  Tf32Guard(const Tf32Guard&) = delete;
  Tf32Guard& operator=(const Tf32Guard&) = delete;

 private:
  bool on_;
  std::array<at::Float32Precision, 3> outer_{};
  /// Whether the older interface's flags had to change.
  bool changed_cublas_flag_;
  bool changed_cudnn_flag_;
};

}  // namespace detddp::detail
