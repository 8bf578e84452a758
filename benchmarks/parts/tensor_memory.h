#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstddef>

namespace bench {

/// LibTorch's allocator for the rest of the process, which counts the bytes in tensors.
class TensorMemory : public c10::Allocator {
 public:
  static TensorMemory& instance() {
    static TensorMemory memory;
    c10::SetCPUAllocator(&memory, /*priority=*/1);
    return memory;
  }

  /// The most bytes that `work` holds at once, beyond those held before it.
  template <typename Work>
  double peak_of(const Work& work) {
    const std::size_t before = peak = held.load();
    work();
    return static_cast<double>(peak - before);
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    auto* block = new Block{c10::alloc_cpu(bytes), bytes};
    const std::size_t now = held += bytes;
    for (std::size_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) {
    }
    return {block->data, block, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  struct Block {
    void* data;
    std::size_t bytes;
  };

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    held -= block->bytes;
    c10::free_cpu(block->data);
  }

  static inline std::atomic<std::size_t> held = 0;
  static inline std::atomic<std::size_t> peak = 0;
};

}  // namespace bench
