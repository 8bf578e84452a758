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

/// The same, on a GPU.
inline constexpr std::array kGpuKernelVariables = {"CUBLAS_WORKSPACE_CONFIG",
                                                   "CUBLASLT_WORKSPACE_SIZE",
                                                   "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
                                                   "TORCH_BLAS_PREFER_CUBLASLT",
                                                   "DISABLE_ADDMM_CUDA_LT",
                                                   "TORCH_CUDNN_V8_API_DISABLED",
                                                   "TORCH_CUDNN_USE_HEURISTIC_MODE_B",
                                                   "TORCH_CUDNN_SDPA_DEPRIORITIZED",
                                                   "CUDNN_ERRATA_JSON_FILE",
                                                   "CUDNN_CONV_WSCAP_DBG",
                                                   "NVIDIA_TF32_OVERRIDE"};

/// The facts about this machine and its libraries that the bits may depend on at this level.
Fields environment_fields(Level level = Level::Standard, c10::Device device = c10::kCPU);

/// Those among them that concern a GPU.
Fields gpu_fields(c10::Device device);

}  // namespace detddp::detail
