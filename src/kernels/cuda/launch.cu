#include <algorithm>

#include "kernels/cuda/launch.h"

namespace detddp::detail {
namespace {

constexpr unsigned kBlockThreads = 256;
constexpr std::uint64_t kItemsPerThread = 4;
constexpr std::uint64_t kMaxBlocks = 1 << 16;

template <typename Body>
__global__ void run_body(const __grid_constant__ Body body) {
  body({(std::uint64_t{blockIdx.x} * blockDim.x) + threadIdx.x,
        std::uint64_t{gridDim.x} * blockDim.x});
}

}  // namespace

cudaError_t launch_on_stream(const Kernel& kernel, cudaStream_t stream) {
  std::visit(
      [&](const auto& body) {
        const std::uint64_t blocks = 1 + (body.count / (kBlockThreads * kItemsPerThread));
        run_body<<<static_cast<unsigned>(std::min(blocks, kMaxBlocks)), kBlockThreads, 0, stream>>>(
            body);
      },
      kernel);
  return cudaGetLastError();
}

}  // namespace detddp::detail
