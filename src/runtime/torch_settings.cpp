#include "runtime/torch_settings.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include "runtime/openmp.h"

namespace detddp::detail {

TorchSettings::TorchSettings(const JobOptions& options, bool fill_empty) : outer_(read()) {
  if (options.device() != c10::kCPU) {
    tf32_.emplace(options.tf32());
  }
  write({.fill_empty = fill_empty, .threads = static_cast<int>(options.intra_op_threads())});
  outer_dynamic_ = exchange_openmp_dynamic(false);
}

TorchSettings::~TorchSettings() {
  write(outer_);
  exchange_openmp_dynamic(outer_dynamic_);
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
