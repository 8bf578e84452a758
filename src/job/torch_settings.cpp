#include "job/torch_settings.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

namespace detddp::detail {

TorchSettings::TorchSettings(const JobOptions& options, bool fill_empty) : outer_(read()) {
  at::Context& context = at::globalContext();
  if (options.device() != c10::kCPU) {
    outer_tf32_ = {context.allowTF32CuBLAS(), context.allowTF32CuDNN()};
    context.setAllowTF32CuBLAS(options.tf32());
    context.setAllowTF32CuDNN(options.tf32());
    // Its size decides which algorithms cuBLAS may pick.
    workspace_.emplace("CUBLAS_WORKSPACE_CONFIG", ":4096:8");
  }
  write({.fill_empty = fill_empty, .threads = static_cast<int>(options.intra_op_threads())});
}

TorchSettings::~TorchSettings() {
  write(outer_);
  if (outer_tf32_) {
    at::globalContext().setAllowTF32CuBLAS((*outer_tf32_)[0]);
    at::globalContext().setAllowTF32CuDNN((*outer_tf32_)[1]);
  }
}

TorchSettings::Values TorchSettings::read() {
  const at::Context& context = at::globalContext();
  return {.deterministic = context.deterministicAlgorithms(),
          .warn_only = context.deterministicAlgorithmsWarnOnly(),
          .fill_empty = context.deterministicFillUninitializedMemory(),
          .deterministic_onednn = context.deterministicMkldnn(),
          .deterministic_cudnn = context.deterministicCuDNN(),
          .benchmark_cudnn = context.benchmarkCuDNN(),
          .threads = at::get_num_threads()};
}

void TorchSettings::write(const Values& values) {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(values.deterministic, values.warn_only);
  context.setDeterministicFillUninitializedMemory(values.fill_empty);
  context.setDeterministicMkldnn(values.deterministic_onednn);
  context.setDeterministicCuDNN(values.deterministic_cudnn);
  context.setBenchmarkCuDNN(values.benchmark_cudnn);
  at::set_num_threads(values.threads);
}

}  // namespace detddp::detail
