#pragma once

#include <ATen/Context.h>

#include <array>

namespace detddp::detail {

/// While it lives, cuBLAS and cuDNN use TF32 or not, whichever of LibTorch's two interfaces the
/// user has set it through. The getters of both agree with it. The older one also covers the CPU's
/// products, which are therefore held to full precision.
class Tf32Guard {
 public:
  explicit Tf32Guard(bool on);
  ~Tf32Guard();
  Tf32Guard(const Tf32Guard&) = delete;
  Tf32Guard& operator=(const Tf32Guard&) = delete;

 private:
  std::array<at::Float32Precision, 4> outer_{};
  /// The older interface's flags.
  at::Float32MatmulPrecision outer_products_;
  bool outer_cudnn_;
};

}  // namespace detddp::detail
