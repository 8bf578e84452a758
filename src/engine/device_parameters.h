#pragma once

#include <detddp/detail/nested.h>

#include "engine/parameter_set.h"

namespace detddp::detail {

/// The wrapped module's parameters and buffers on one device: on its own, the tensors themselves,
/// and on another GPU, copies that all the replicas there share.
class DeviceParameters {
 public:
  DeviceParameters(const ParameterSet& originals, c10::Device device)
      : originals_(&originals), device_(device) {
    refresh();
  }

  c10::Device device() const { return device_; }
  const Tensors& parameters() const { return parameters_; }
  const Tensors& buffers() const { return buffers_; }

  /// Copies every value again: an optimizer may write through `data()`, which leaves no trace.
  void refresh();

 private:
  void follow(const UniqueTensors& list, Tensors& own) const;

  const ParameterSet* originals_;
  c10::Device device_;
  Tensors parameters_;
  Tensors buffers_;
};

}  // namespace detddp::detail
