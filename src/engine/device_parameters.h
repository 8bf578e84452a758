#pragma once

#include <detddp/detail/nested.h>

#include <span>
#include <vector>

#include "engine/parameter_set.h"

namespace detddp::detail {

/// The wrapped module's parameters and buffers on one device: on its own, the tensors themselves,
/// and on another GPU, copies that all the replicas there share.
struct DeviceParameters {
  c10::Device device;
  Tensors parameters;
  Tensors buffers;
};

/// Keeps a process's other GPUs up to date with its first.
class ParameterBroadcast {
 public:
  /// The other GPUs have no tensors before the first `refresh`.
  ParameterBroadcast(const ParameterSet& originals, const std::vector<c10::Device>& devices);

  const std::vector<DeviceParameters>& by_device() const { return by_device_; }

  /// Sends the tensors that may have changed, packed into a few flat copies for each GPU.
  void refresh();
  /// Once the replicas are done. Without it, the next `refresh` sends every tensor.
  void watch();

 private:
  /// A tensor of the first GPU, as it was last sent.
  struct Sent {
    const void* memory = nullptr;
    std::uint64_t writes = 0;
    bool operator==(const Sent&) const = default;
  };

  /// Parameters come first, and then buffers.
  at::Tensor& tensor(std::size_t device, std::size_t index);
  void send(std::span<const std::size_t> indices);

  std::vector<DeviceParameters> by_device_;
  std::vector<Sent> sent_;
};

}  // namespace detddp::detail
