#include "engine/device_parameters.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

namespace detddp::detail {
namespace {

// A view's alignment can change an operator's bits. Allocations are aligned to at least this.
constexpr std::int64_t kGpuAlignment = 256;

std::int64_t misalignment(const at::Tensor& tensor) {
  return tensor.storage_offset() % (kGpuAlignment / tensor.element_size());
}

bool has_form_of(const at::Tensor& tensor, const at::Tensor& original) {
  return tensor.defined() && tensor.dtype() == original.dtype() &&
         tensor.sizes() == original.sizes() && tensor.strides() == original.strides() &&
         tensor.storage_offset() == misalignment(original);
}

at::Tensor in_form_of(const at::Tensor& original, c10::Device device) {
  const std::size_t length = at::detail::computeStorageNbytes(
      original.sizes(), original.strides(), /*itemsize=*/1, misalignment(original));
  return at::empty({static_cast<std::int64_t>(length)}, at::device(device).dtype(original.dtype()))
      .as_strided(original.sizes(), original.strides(), misalignment(original))
      .variable_data();
}

}  // namespace

void DeviceParameters::refresh() {
  follow(originals_->parameters(), parameters_);
  follow(originals_->buffers(), buffers_);
}

void DeviceParameters::follow(const UniqueTensors& list, Tensors& own) const {
  own.resize(list.size());
  for (std::size_t index = 0; index < own.size(); ++index) {
    const at::Tensor& original = list[index].tensor;
    if (original.device() == device_) {
      own[index] = original;
      continue;
    }
    const c10::InferenceMode outside_inference_mode(false);
    if (!has_form_of(own[index], original)) {
      own[index] = in_form_of(original, device_);
    }
    own[index].variable_data().copy_(original.variable_data());
  }
}

}  // namespace detddp::detail
