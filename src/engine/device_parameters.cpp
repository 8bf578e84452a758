#include "engine/device_parameters.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include "device/foreach.h"
#include "engine/write_detector.h"
#include "support/dense.h"

namespace detddp::detail {
namespace {

// A view's alignment can change an operator's bits. Allocations are aligned to at least this.
constexpr std::int64_t kGpuAlignment = 256;
// Bounds the memory that a copy takes on each GPU, unless one tensor is larger.
constexpr std::size_t kFlatCopyBytes = std::size_t{256} << 20;

std::size_t aligned_size(const at::Tensor& tensor) {
  return (memory_of(tensor).size() + kGpuAlignment - 1) / kGpuAlignment * kGpuAlignment;
}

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
  at::Tensor tensor =
      at::empty({static_cast<std::int64_t>(length)}, at::device(device).dtype(original.dtype()))
          .as_strided(original.sizes(), original.strides(), misalignment(original))
          .variable_data();
  tensor._set_conj(original.is_conj());
  tensor._set_neg(original.is_neg());
  return tensor;
}

}  // namespace

ParameterBroadcast::ParameterBroadcast(const ParameterSet& originals,
                                       const std::vector<c10::Device>& devices)
    : sent_(originals.parameters().size() + originals.buffers().size()) {
  for (const c10::Device& device : devices) {
    by_device_.push_back(
        {device, Tensors(originals.parameters().size()), Tensors(originals.buffers().size())});
  }
  std::ranges::transform(originals.parameters(), by_device_.front().parameters.begin(),
                         &NamedTensor::tensor);
  std::ranges::transform(originals.buffers(), by_device_.front().buffers.begin(),
                         &NamedTensor::tensor);
}

at::Tensor& ParameterBroadcast::tensor(std::size_t device, std::size_t index) {
  auto& [where, parameters, buffers] = by_device_[device];
  return index < parameters.size() ? parameters[index] : buffers[index - parameters.size()];
}

void ParameterBroadcast::refresh() {
  if (by_device_.size() == 1) {
    return;
  }
  const c10::InferenceMode outside_inference_mode(false);
  std::vector<Sent> present;
  std::vector<std::size_t> changed;
  std::size_t bytes = 0;
  for (std::size_t index = 0; index < sent_.size(); ++index) {
    const at::Tensor& original = tensor(0, index);
    present.push_back({original.const_data_ptr(), count_writes(original)});
    if (!has_form_of(tensor(1, index), original)) {
      for (std::size_t device = 1; device < by_device_.size(); ++device) {
        tensor(device, index) = in_form_of(original, by_device_[device].device);
      }
      sent_[index] = {};
    }
    if (present.back() == sent_[index]) {
      continue;
    }
    bytes += aligned_size(original);
    if (bytes > kFlatCopyBytes) {
      send(std::exchange(changed, {}));
      bytes = aligned_size(original);
    }
    changed.push_back(index);
  }
  send(changed);
  sent_ = std::move(present);
  for (std::size_t index = 0; index < sent_.size(); ++index) {
    stop_watching_writes(tensor(0, index));
  }
}

void ParameterBroadcast::watch() {
  for (std::size_t index = 0; by_device_.size() > 1 && index < sent_.size(); ++index) {
    watch_writes(tensor(0, index));
  }
}

void ParameterBroadcast::send(std::span<const std::size_t> indices) {
  std::vector<std::size_t> starts{0};
  for (const std::size_t index : indices) {
    starts.push_back(starts.back() + aligned_size(tensor(0, index)));
  }
  if (starts.back() == 0) {
    return;
  }
  const at::Tensor flat = at::empty({static_cast<std::int64_t>(starts.back())},
                                    at::device(by_device_.front().device).dtype(at::kByte));
  for (std::size_t device = 0; device < by_device_.size(); ++device) {
    const at::Tensor there = flat.to(by_device_[device].device);
    std::vector<CopyTask> tasks;
    for (std::size_t place = 0; place < indices.size(); ++place) {
      const at::Tensor& own = tensor(device, indices[place]);
      const auto memory = memory_of(own);
      std::byte* packed = elements<std::byte>(there).data() + starts[place];
      tasks.push_back(
          device == 0 ? CopyTask{memory.data(), packed, memory.size()}
                      : CopyTask{packed, static_cast<std::byte*>(own.data_ptr()), memory.size()});
    }
    run_tasks(there.device(), tasks);
  }
}

}  // namespace detddp::detail
