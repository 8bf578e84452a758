#include "engine/replica_buffers.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "device/foreach.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

std::pair<const void*, std::int64_t> mark_of(const at::Tensor& tensor) {
  return {tensor.const_data_ptr(), tensor._version()};
}

}  // namespace

std::int64_t sum_of_versions(const Tensors& tensors) {
  std::int64_t versions = 0;
  for (const at::Tensor& tensor : tensors) {
    versions += tensor._version();
  }
  return versions;
}

at::Tensor assignable(const at::Tensor& value, const NamedTensor& buffer, c10::Device device) {
  if (!value.defined() || value.layout() != at::kStrided) {
    fail("the buffer \"", buffer.name, "\" was assigned ",
         value.defined() ? "a sparse" : "an undefined",
         " tensor; assign a dense one, empty if need be");
  }
  // A copy, since the buffer is later written in place.
  return value.detach()
      .to(device, value.scalar_type(), /*non_blocking=*/false, /*copy=*/true)
      .variable_data();
}

// Never a write in place: a graph may have saved the old value, and would refuse a changed one.
void ReplicaBuffers::bind(std::size_t index, const at::Tensor& data) {
  for (const at::Tensor& buffer : aliases_[index]) {
    buffer.set_data(data);
    buffer.unsafeGetTensorImpl()->set_version_counter(
        data.unsafeGetTensorImpl()->version_counter());
  }
}

const NamedTensor& ReplicaBuffers::original(std::size_t index) const {
  const UniqueTensors& buffers = originals_->buffers();
  return index < buffers.size() ? buffers[index]
                                : originals_->parameters()[parameters_[index - buffers.size()]];
}

void ReplicaBuffers::add_parameter(std::size_t parameter, Tensors leaves) {
  parameters_.push_back(parameter);
  aliases_.push_back(std::move(leaves));
  is_shared_ = true;
}

void ReplicaBuffers::reset(Tensors initial) {
  initial_ = std::move(initial);
  initial_versions_ = sum_of_versions(initial_);
  marks_.clear();
  std::vector<TensorCopy> copies;
  for (std::size_t index = 0; index < size(); ++index) {
    const at::Tensor& buffer = (*this)[index];
    const at::Tensor& value = initial_[index];
    // On a GPU, a copy costs less than waiting for a comparison.
    if (is_shared_ || !value.is_cpu() || buffer.strides() != value.strides() ||
        !same_bits(buffer, value)) {
      copies.push_back({value, at::empty_like(value.variable_data())});
      bind(index, copies.back().to);
    }
    if (!value.is_cpu()) {
      marks_.push_back(mark_of(buffer));
    }
  }
  copy_tensors(copies);
  is_shared_ = false;
}

// Batchnorm writes its statistics without touching their version counters. Comparing values finds
// that, but would make the host wait for a GPU.
bool ReplicaBuffers::has_changed(std::size_t index) const {
  if (marks_.empty()) {
    return !same_bits((*this)[index], initial_[index]);
  }
  return mark_of((*this)[index]) != marks_[index] ||
         std::ranges::any_of(originals_->statistics(), [&](const RunningStatistics& layer) {
           return layer.mean == index || layer.variance == index;
         });
}

bool ReplicaBuffers::initial_was_written() const {
  return sum_of_versions(initial_) != initial_versions_;
}

void ReplicaBuffers::assign(std::size_t index, const at::Tensor& value) {
  bind(index, assignable(value, original(index), (*this)[index].device()));
}

Tensors ReplicaBuffers::save() {
  Tensors saved;
  for (const Tensors& tensors : aliases_) {
    saved.push_back(tensors.front().tensor_data());
  }
  is_shared_ = true;
  return saved;
}

void ReplicaBuffers::restore(std::span<const at::Tensor> saved) {
  for (std::size_t index = 0; index < saved.size(); ++index) {
    bind(index, saved[index]);
  }
  is_shared_ = true;
}

}  // namespace detddp::detail
