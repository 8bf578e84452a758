#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "device/nccl.h"
#include "kernels/gpu_kernels.h"
#include "support/fields.h"

namespace detddp::detail {

/// All that only a GPU's own libraries can do. Everything else goes through LibTorch's devices,
/// streams and events, so tests run it on a simulated device.
class Accelerator {
 public:
  Accelerator() = default;
  virtual ~Accelerator() = default;
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;

  virtual c10::DeviceType type() const = 0;
  /// The visible GPUs. 0 without a driver.
  virtual std::int64_t count() const = 0;
  /// The same in every process that sees this GPU, under whichever index.
  virtual std::string identity(c10::Device device) const = 0;
  /// The GPU's model, with the versions of the runtime and of cuDNN that are loaded.
  virtual std::string model(c10::Device device) const = 0;
  /// The versions of the other libraries that the bits depend on.
  virtual Fields library_versions() const = 0;
  /// Whether LibTorch would choose the kernels of its products by timing them.
  virtual bool tunes_by_timing() const = 0;
  /// The allocations that have found no memory so far.
  virtual std::int64_t failed_allocations(c10::Device device) const = 0;
  /// On the device's current stream.
  virtual void launch(c10::Device device, const Kernel& kernel) = 0;
  /// A copy in host memory that a GPU can read while the host goes on.
  virtual at::Tensor pinned(const at::Tensor& tensor) = 0;
  virtual Nccl& nccl() = 0;
};

/// Null in a build without CUDA. A test may put another in its place, before any scope or job.
Accelerator*& accelerator();

inline bool is_gpu(c10::DeviceType type) {
  return accelerator() != nullptr && accelerator()->type() == type;
}

/// The dispatch key of dense tensors on a GPU, or `Undefined`.
inline c10::DispatchKey gpu_key() {
  return accelerator() != nullptr
             ? c10::computeDispatchKey(std::nullopt, c10::kStrided, accelerator()->type())
             : c10::DispatchKey::Undefined;
}

/// Those of the devices that detddp computes on.
inline std::vector<c10::DispatchKey> autograd_keys() {
  std::vector keys{c10::DispatchKey::AutogradCPU};
  if (accelerator() != nullptr) {
    keys.push_back(c10::getAutogradKeyFromBackend(c10::toBackendComponent(gpu_key())));
  }
  return keys;
}

}  // namespace detddp::detail
