// What the runtime and the driver say of the GPUs, which have an H100's figures.

#include <cuda.h>

#include <cstring>
#include <string_view>

#include "null_gpu/library/machine.h"

using null_gpu::current_device;

namespace {

template <typename T, typename Value>
cudaError_t answer(T* place, Value value) {
  *place = static_cast<T>(value);
  return cudaSuccess;
}

CUresult unsupported_driver_call() { return CUDA_ERROR_NOT_SUPPORTED; }

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  std::string_view("Null GPU").copy(properties.name, sizeof(properties.name));
  properties.uuid.bytes[0] = static_cast<char>(1 + device);
  properties.major = 9;
  properties.multiProcessorCount = 132;
  properties.warpSize = 32;
  properties.totalGlobalMem = null_gpu::kMemoryBytes;
  properties.maxThreadsPerBlock = properties.maxThreadsDim[0] = properties.maxThreadsDim[1] = 1024;
  properties.maxThreadsDim[2] = 64;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.maxBlocksPerMultiProcessor = 32;
  properties.maxGridSize[0] = INT32_MAX;
  properties.maxGridSize[1] = properties.maxGridSize[2] = 65535;
  properties.regsPerBlock = properties.regsPerMultiprocessor = 65536;
  properties.sharedMemPerBlock = 48 << 10;
  properties.sharedMemPerBlockOptin = 227 << 10;
  properties.sharedMemPerMultiprocessor = 228 << 10;
  properties.l2CacheSize = 50 << 20;
  return properties;
}

}  // namespace

extern "C" {

cudaError_t cudaRuntimeGetVersion(int* version) {
  return answer(version, null_gpu::kRuntimeVersion);
}
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, null_gpu::kDriverVersion); }
std::size_t cudnnGetVersion() { return null_gpu::kCudnnVersion; }

// Every call returns its own error.
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, null_gpu::device_count()); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) {
  return device >= 0 && device < null_gpu::device_count() ? answer(&current_device, device)
                                                          : cudaErrorInvalidDevice;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 1); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return answer(properties, properties_of(device));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const cudaDeviceProp properties = properties_of(device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return answer(value, properties.major);
    case cudaDevAttrComputeCapabilityMinor:
      return answer(value, properties.minor);
    case cudaDevAttrMultiProcessorCount:
      return answer(value, properties.multiProcessorCount);
    case cudaDevAttrWarpSize:
      return answer(value, properties.warpSize);
    case cudaDevAttrMaxThreadsPerBlock:
      return answer(value, properties.maxThreadsPerBlock);
    case cudaDevAttrMaxGridDimX:
      return answer(value, properties.maxGridSize[0]);
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return answer(value, properties.maxThreadsPerMultiProcessor);
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return answer(value, properties.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return answer(value, properties.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return answer(value, properties.sharedMemPerMultiprocessor);
    default:
      return cudaErrorNotSupported;
  }
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->binaryVersion = attributes->ptxVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   std::size_t, unsigned) {
  return answer(blocks, 1);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = reinterpret_cast<void*>(unsupported_driver_call);
  return answer(status, cudaDriverEntryPointSuccess);
}

// LibTorch looks these up in libcuda.so.1, which is this library's soname.

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&current_device);
  return CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule*, const void*) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = reinterpret_cast<CUfunction>(unsupported_driver_call);
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  null_gpu::launch_stock_kernel(stream);
  return CUDA_SUCCESS;
}

}  // extern "C"
