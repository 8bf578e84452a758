#pragma once

#include <detddp/job.h>

#include <array>

#include "support/fields.h"

namespace detddp::detail {

/// Each of these makes a library pick other kernels.
inline constexpr std::array kKernelVariables = {
    "MKL_CBWR",         "MKL_ENABLE_INSTRUCTIONS",    "ONEDNN_MAX_CPU_ISA",
    "DNNL_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE",
    "GLIBC_TUNABLES",   "OPENBLAS_CORETYPE"};

/// The facts about this machine and its libraries that the bits may depend on at this level.
Fields environment_fields(Level level = Level::Standard, c10::Device device = c10::kCPU);

std::string gpu_model(c10::Device device);

}  // namespace detddp::detail
