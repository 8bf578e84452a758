#include "job/tf32.h"

namespace detddp::detail {
namespace {

using Precisions = std::array<at::Float32Precision, 3>;

constexpr std::array kTf32Ops = {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN};

void set_precisions(const Precisions& precisions) {
  for (std::size_t index = 0; index < kTf32Ops.size(); ++index) {
    at::globalContext().setFloat32Precision(at::Float32Backend::CUDA, kTf32Ops[index],
                                            precisions[index]);
  }
}

// The older getters throw while their flag disagrees with the precisions. That is the only way to
// read the flag.
template <typename Getter>
bool disagrees(const Getter& getter) {
  try {
    getter();
    return false;
  } catch (const c10::Error&) {
    return true;
  }
}

void set_flags(bool cublas, bool cudnn, bool on) {
  if (cublas) {
    at::globalContext().setAllowTF32CuBLAS(on);
  }
  if (cudnn) {
    at::globalContext().setAllowTF32CuDNN(on);
  }
}

}  // namespace

Tf32Guard::Tf32Guard(bool on) : on_(on) {
  const at::Context& context = at::globalContext();
  for (std::size_t index = 0; index < kTf32Ops.size(); ++index) {
    outer_[index] = context.float32Precision(at::Float32Backend::CUDA, kTf32Ops[index]);
  }
  Precisions wanted{};
  wanted.fill(on ? at::Float32Precision::TF32 : at::Float32Precision::IEEE);
  set_precisions(wanted);
  changed_cublas_flag_ = disagrees([&] { return context.allowTF32CuBLAS(); });
  changed_cudnn_flag_ = disagrees([&] { return context.allowTF32CuDNN(); });
  set_flags(changed_cublas_flag_, changed_cudnn_flag_, on);
  // Again, since a flag that is turned off makes its operators inherit the general precision.
  set_precisions(wanted);
}

Tf32Guard::~Tf32Guard() {
  set_flags(changed_cublas_flag_, changed_cudnn_flag_, !on_);
  set_precisions(outer_);
}

}  // namespace detddp::detail
