#include "runtime/tf32.h"

#include <utility>

namespace detddp::detail {
namespace {

using Precision = at::Float32Precision;

constexpr std::array<std::pair<at::Float32Backend, at::Float32Op>, 4> kPrecisionKeys = {
    {{at::Float32Backend::CUDA, at::Float32Op::MATMUL},
     {at::Float32Backend::CUDA, at::Float32Op::CONV},
     {at::Float32Backend::CUDA, at::Float32Op::RNN},
     {at::Float32Backend::MKLDNN, at::Float32Op::MATMUL}}};

void set_precisions(const std::array<Precision, 4>& precisions) {
  for (std::size_t index = 0; index < kPrecisionKeys.size(); ++index) {
    const auto [backend, op] = kPrecisionKeys[index];
    at::globalContext().setFloat32Precision(backend, op, precisions[index]);
  }
}

void set_gpu_precision(Precision precision) {
  set_precisions({precision, precision, precision, Precision::IEEE});
}

}  // namespace

Tf32Guard::Tf32Guard(bool on) {
  at::Context& context = at::globalContext();
  for (std::size_t index = 0; index < kPrecisionKeys.size(); ++index) {
    const auto [backend, op] = kPrecisionKeys[index];
    outer_[index] = context.float32Precision(backend, op);
  }
  // The older getters throw while they disagree with the precisions. At full precision the first
  // never does, and the second only if its flag is on.
  set_gpu_precision(Precision::IEEE);
  outer_products_ = context.float32MatmulPrecision();
  try {
    outer_cudnn_ = context.allowTF32CuDNN();
  } catch (const c10::Error&) {
    outer_cudnn_ = true;
  }

  context.setAllowTF32CuBLAS(on);
  context.setAllowTF32CuDNN(on);
  // Last, since a flag that is turned off makes its operators inherit the general precision.
  set_gpu_precision(on ? Precision::TF32 : Precision::IEEE);
}

Tf32Guard::~Tf32Guard() {
  constexpr std::array kNames = {"highest", "high", "medium"};
  at::globalContext().setFloat32MatmulPrecision(kNames[static_cast<std::size_t>(outer_products_)]);
  at::globalContext().setAllowTF32CuDNN(outer_cudnn_);
  set_precisions(outer_);
}

}  // namespace detddp::detail
