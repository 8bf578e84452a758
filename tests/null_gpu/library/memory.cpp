// A GPU's memory is host memory, whose pages cost nothing until a copy touches them.

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "null_gpu/library/machine.h"

using null_gpu::Timeline;

namespace {

struct Mapping {
  std::size_t size;
  cudaMemoryType type;
  int device;
};

struct Mappings {
  static Mappings& instance() {
    static auto* const mappings = new Mappings();
    return *mappings;
  }

  std::mutex mutex;
  std::map<const std::byte*, Mapping, std::greater<>> by_start;
};

cudaError_t map_memory(void** data, std::size_t size, cudaMemoryType type) {
  *data = size > null_gpu::kMemoryBytes ? MAP_FAILED
                                        : mmap(nullptr, size + 1, PROT_READ | PROT_WRITE,
                                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*data == MAP_FAILED) {
    *data = nullptr;
    return cudaErrorMemoryAllocation;
  }
  const std::scoped_lock lock(Mappings::instance().mutex);
  Mappings::instance().by_start[static_cast<std::byte*>(*data)] = {size, type,
                                                                   null_gpu::current_device};
  return cudaSuccess;
}

cudaError_t unmap_memory(void* data) {
  const std::scoped_lock lock(Mappings::instance().mutex);
  if (const auto node = Mappings::instance().by_start.extract(static_cast<std::byte*>(data))) {
    munmap(data, node.mapped().size + 1);
  }
  return cudaSuccess;
}

Mapping mapping_of(const void* data) {
  const auto* byte = static_cast<const std::byte*>(data);
  const std::scoped_lock lock(Mappings::instance().mutex);
  const auto found = Mappings::instance().by_start.lower_bound(byte);
  return found != Mappings::instance().by_start.end() && byte < found->first + found->second.size
             ? found->second
             : Mapping{0, cudaMemoryTypeUnregistered, 0};
}

void record_copy(cudaStream_t stream, const void* data, std::size_t size, bool writes) {
  if (mapping_of(data).type == cudaMemoryTypeDevice) {
    null_gpu::checked("a copy", [&] {
      Timeline::instance().access(null_gpu::stream_of(stream), data, size, writes, /*peer=*/true);
    });
  }
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** data, std::size_t size) {
  null_gpu::attach_to_libtorch();
  return map_memory(data, size, cudaMemoryTypeDevice);
}
cudaError_t cudaFree(void* data) {
  return cudaDeviceSynchronize() == cudaSuccess ? unmap_memory(data) : cudaErrorUnknown;
}
cudaError_t cudaHostAlloc(void** data, std::size_t size, unsigned) {
  return map_memory(data, size, cudaMemoryTypeHost);
}
cudaError_t cudaFreeHost(void* data) { return unmap_memory(data); }

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = *total = null_gpu::kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  const Mapping mapping = mapping_of(data);
  *attributes = {.type = mapping.type, .device = mapping.device};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  ++null_gpu::counters.copies;
  record_copy(stream, from, size, /*writes=*/false);
  record_copy(stream, to, size, /*writes=*/true);
  std::memmove(to, from, size);
  return cudaSuccess;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, std::size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemcpy(void* to, const void* from, std::size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t size, cudaStream_t stream) {
  ++null_gpu::counters.launches;
  record_copy(stream, data, size, /*writes=*/true);
  std::memset(data, value, size);
  return cudaSuccess;
}

}  // extern "C"
