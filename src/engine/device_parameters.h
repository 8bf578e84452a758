#pragma once

#include <detddp/detail/tensor_lists.h>

#include "engine/parameter_set.h"

namespace detddp::detail {

/// The master's parameters and buffers on one device: on its own, the tensors themselves, and on
/// another GPU, copies that all the replicas there share.
class DeviceParameters {
 public:
  DeviceParameters(const Master& master, c10::Device device) : master_(&master), device_(device) {
    refresh();
  }

  c10::Device device() const { return device_; }
  const Tensors& parameters() const { return parameters_; }
  const Tensors& buffers() const { return buffers_; }

  /// Copies every value again: an optimizer may write through `data()`, which leaves no trace.
  void refresh();

 private:
  void follow(const UniqueTensors& originals, Tensors& own) const;

  const Master* master_;
  c10::Device device_;
  Tensors parameters_;
  Tensors buffers_;
};

}  // namespace detddp::detail
