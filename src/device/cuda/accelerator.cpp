#include "device/accelerator.h"

#include <ATen/Context.h>
#include <ATen/cuda/tunable/Tunable.h>
#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <dlfcn.h>
#include <nccl.h>

#include "kernels/cuda/launch.h"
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

int version_from(cudaError_t (*query)(int*)) {
  int version = 0;
  C10_CUDA_CHECK(query(&version));
  return version;
}

// Not linked, which could load the toolkit's copy of a library in place of LibTorch's own.
std::string loaded_version(const char* function) {
  auto* const query = reinterpret_cast<std::size_t (*)()>(dlsym(RTLD_DEFAULT, function));
  return query != nullptr ? concat(query()) : "built in";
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
                  " multiprocessors, CUDA ", version_from(cudaRuntimeGetVersion), ", cuDNN ",
                  hooks.hasCuDNN() ? hooks.versionRuntimeCuDNN() : 0);
  }

  Fields library_versions() const override {
    return {{"cuBLAS", loaded_version("cublasLtGetVersion")},
            {"CUDA driver", concat(version_from(cudaDriverGetVersion))}};
  }

  bool tunes_by_timing() const override {
    return at::cuda::tunable::getTuningContext()->IsTunableOpEnabled();
  }

  std::int64_t failed_allocations(c10::Device device) const override {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    return c10::cuda::CUDACachingAllocator::getDeviceStats(device.index()).num_ooms;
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
