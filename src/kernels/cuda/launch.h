#pragma once

#include <cuda_runtime_api.h>

#include "kernels/gpu_kernels.h"

namespace detddp::detail {

/// On the current device.
cudaError_t launch_on_stream(const Kernel& kernel, cudaStream_t stream);

}  // namespace detddp::detail
