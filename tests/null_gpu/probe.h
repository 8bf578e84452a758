#pragma once

// The null GPU is a preloaded library that stands in for the CUDA runtime and driver, cuBLAS and
// NCCL, under the real CUDA LibTorch. It does copies and runs no kernel, so it proves control flow
// and no value. `null-gpu PROGRAM` runs a program on it.
//
// It prints each misuse that it sees, and the process then exits with status 70 in place of its
// own.
//
//   NULL_GPU_COUNT    The number of GPUs; by default 4
//   NULL_GPU_TIMEOUT  The seconds that a transfer may wait for its match; by default 120

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace null_gpu {

inline constexpr int kMisuseStatus = 70;

/// Made up, so that a test can tell them from the constants in the headers.
inline constexpr int kRuntimeVersion = 13091;
inline constexpr int kDriverVersion = 13092;
inline constexpr int kCublasVersion = 139903;
inline constexpr int kCudnnVersion = 99904;

/// Of this process, over all its GPUs.
struct Counts {
  /// Kernels, memsets and calls of cuBLAS.
  std::int64_t launches = 0;
  std::int64_t copies = 0;
  /// Times that the host blocked on a GPU, or polled a stream to its end.
  std::int64_t waits = 0;
  /// NCCL's groups that hold a transfer.
  std::int64_t groups = 0;

  Counts operator-(const Counts& earlier) const {
    return {launches - earlier.launches, copies - earlier.copies, waits - earlier.waits,
            groups - earlier.groups};
  }
};

struct Probe {
  Counts (*counts)();
  /// A line for each misuse since the last call. They no longer change the exit status.
  std::string (*take_misuses)();
};

inline const Probe& probe() {
  const auto* found = static_cast<const Probe*>(dlsym(RTLD_DEFAULT, "null_gpu_probe"));
  if (found == nullptr) {
    throw std::runtime_error("this program needs the null GPU; start it through bin/null-gpu");
  }
  return *found;
}

}  // namespace null_gpu
