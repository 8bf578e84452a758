#include "device/accelerator.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <nccl.h>

#include "cuda/launch.h"
#include "support/error.h"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0), "detddp needs NCCL 2.27 or later");

namespace detddp::detail {
namespace {

class NcclLibrary final : public Nccl {
 public:
  std::string unique_id() override {
    ncclUniqueId id;
    check(ncclGetUniqueId(&id));
    return {id.internal, sizeof(id.internal)};
  }

  void group_start() override { check(ncclGroupStart()); }
  void group_end() override { check(ncclGroupEnd()); }

  void init_rank(Comm& comm, std::int64_t ranks, const std::string& id,
                 std::int64_t rank) override {
    ncclUniqueId unique{};
    id.copy(unique.internal, sizeof(unique.internal));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    check(ncclCommInitRankConfig(reinterpret_cast<ncclComm_t*>(&comm), static_cast<int>(ranks),
                                 unique, static_cast<int>(rank), &config));
  }

  void send(Comm comm, std::span<const std::byte> bytes, std::int64_t peer,
            c10::Stream stream) override {
    check(ncclSend(bytes.data(), bytes.size(), ncclUint8, static_cast<int>(peer),
                   static_cast<ncclComm_t>(comm), c10::cuda::CUDAStream(stream)));
  }

  void receive(Comm comm, std::span<std::byte> bytes, std::int64_t peer,
               c10::Stream stream) override {
    check(ncclRecv(bytes.data(), bytes.size(), ncclUint8, static_cast<int>(peer),
                   static_cast<ncclComm_t>(comm), c10::cuda::CUDAStream(stream)));
  }

  bool is_ready(Comm comm) override {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(static_cast<ncclComm_t>(comm), &state));
    check(state);
    return state == ncclSuccess;
  }

  void abort(Comm comm) noexcept override { ncclCommAbort(static_cast<ncclComm_t>(comm)); }

 private:
  static void check(ncclResult_t result) {
    if (result != ncclSuccess && result != ncclInProgress) {
      fail(ncclGetErrorString(result), ": ", ncclGetLastError(nullptr));
    }
  }
};

cudaDeviceProp properties_of(c10::Device device) {
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
  return properties;
}

class Cuda final : public Accelerator {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  std::int64_t count() const override { return c10::cuda::device_count(); }

  std::string identity(c10::Device device) const override {
    const cudaUUID_t id = properties_of(device).uuid;
    return {id.bytes, sizeof(id.bytes)};
  }

  // Kernels size their grids, and so order their sums, by the number of multiprocessors.
  std::string model(c10::Device device) const override {
    const cudaDeviceProp properties = properties_of(device);
    const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
    return concat(properties.name, " with ", properties.multiProcessorCount,
                  " multiprocessors, CUDA ", hooks.versionCUDART(), ", cuDNN ",
                  hooks.hasCuDNN() ? hooks.versionCuDNN() : 0);
  }

  void launch(c10::Device device, const Kernel& kernel) override {
    const c10::cuda::CUDAGuard guard(device);
    C10_CUDA_CHECK(launch_on_stream(kernel, c10::cuda::getCurrentCUDAStream()));
  }

  // Not pin_memory(), which refuses an expanded tensor, and shares one that is already pinned.
  at::Tensor pinned(const at::Tensor& tensor) override {
    return at::empty_like(tensor, tensor.options().pinned_memory(true)).copy_(tensor);
  }

  Nccl& nccl() override { return nccl_; }

 private:
  NcclLibrary nccl_;
};

}  // namespace

Accelerator*& accelerator() {
  static Cuda cuda;
  static Accelerator* current = &cuda;
  return current;
}

}  // namespace detddp::detail
