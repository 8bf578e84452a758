#include "engine/lease.h"

#include <ATen/TensorOperators.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/variable.h>

#include <optional>
#include <utility>

#include "engine/tensor_spec.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

// Tensors made in inference mode could not become a module's.
class OutsideInferenceMode {
 public:
  OutsideInferenceMode() {
    if (c10::InferenceMode::is_enabled()) {
      guard_.emplace(false);
    }
  }

 private:
  std::optional<c10::InferenceMode> guard_;
};

Lease::Hooks& hooks_of(const at::Tensor& parameter) {
  return torch::autograd::impl::materialize_autograd_meta(parameter)->hooks_;
}

std::pair<const void*, std::int64_t> mark_of(const at::Tensor& tensor) {
  return {tensor.const_data_ptr(), tensor._version()};
}

std::int64_t versions_of(const Tensors& tensors) {
  std::int64_t versions = 0;
  for (const at::Tensor& tensor : tensors) {
    versions += tensor._version();
  }
  return versions;
}

}  // namespace

Lease::Lease(ReplicatedModule& model, Seat seat, bool eval_mode)
    : model_(&model), copy_(&model.copy(seat)) {
  const OutsideInferenceMode outside;
  const Master& master = model.master();
  if (copy_->is_master()) {
    first_buffers_ = copy_->lend_buffers();
    for (const NamedTensor& named : master.parameters().tensors) {
      master_gradients_.push_back(std::exchange(named.tensor.mutable_grad(), {}));
      master_hooks_.push_back(std::exchange(hooks_of(named.tensor), {}));
    }
  } else {
    copy_->follow_parameters(master);
    first_buffers_ = copy_->mirror().buffers();
  }
  copy_->reset_buffers(first_buffers_);
  first_buffer_versions_ = versions_of(first_buffers_);
  for (std::size_t index = 0;
       !model.job().dist().device().is_cpu() && index < first_buffers_.size(); ++index) {
    buffer_marks_.push_back(mark_of(copy_->buffer(index)));
  }

  for (const NamedModule& layer : master.parts().modules) {
    master_modes_.push_back(layer.module->is_training());
  }
  copy_->set_modes(eval_mode ? std::vector<bool>(master_modes_.size()) : master_modes_);

  first_versions_.reserve(master.parameters().size());
  for (std::size_t parameter = 0; parameter < master.parameters().size(); ++parameter) {
    first_versions_.push_back(versions_of(copy_->leaves(parameter)));
  }
}

Lease::~Lease() {
  const OutsideInferenceMode outside;
  copy_->on_gradient = nullptr;
  for (std::size_t parameter = 0; parameter < first_versions_.size(); ++parameter) {
    for (at::Tensor& leaf : copy_->leaves(parameter)) {
      leaf.mutable_grad() = copy_->is_master() ? master_gradients_[parameter] : at::Tensor();
    }
  }
  if (copy_->is_master()) {
    for (std::size_t parameter = 0; parameter < master_hooks_.size(); ++parameter) {
      hooks_of(copy_->leaves(parameter).front()) = std::move(master_hooks_[parameter]);
    }
    copy_->restore_buffers(first_buffers_);
    copy_->set_modes(master_modes_);
  }
}

bool Lease::has_gradients() const {
  for (std::size_t parameter = 0; parameter < first_versions_.size(); ++parameter) {
    for (const at::Tensor& leaf : copy_->leaves(parameter)) {
      if (leaf.grad().defined()) {
        return true;
      }
    }
  }
  return false;
}

at::Tensor Lease::take_gradient(std::size_t parameter) const {
  at::Tensor total;
  for (at::Tensor& leaf : copy_->leaves(parameter)) {
    at::Tensor gradient = std::exchange(leaf.mutable_grad(), {});
    if (!total.defined()) {
      total = std::move(gradient);
    } else if (gradient.defined()) {
      gradient = gradient.to(sum_type(gradient.scalar_type()));
      total = total.is_sparse() ? gradient + total : total + gradient;
    }
  }
  return total;
}

// Batchnorm writes its statistics without touching their version counters. Comparing values finds
// that, but would make the host wait for a GPU.
bool Lease::changed_buffer(std::size_t index) const {
  if (buffer_marks_.empty()) {
    return !same_bits(copy_->buffer(index), first_buffers_[index]);
  }
  return mark_of(copy_->buffer(index)) != buffer_marks_[index] ||
         std::ranges::any_of(model_->master().statistics(), [&](const RunningStatistics& layer) {
           return layer.mean == index || layer.variance == index;
         });
}

void Lease::check_shared_tensors() const {
  if (versions_of(first_buffers_) != first_buffer_versions_) {
    fail(
        "a callback changed the wrapped module's own buffers; call replica->forward, not the "
        "module that you wrapped");
  }
  for (std::size_t parameter = 0; parameter < first_versions_.size(); ++parameter) {
    if (versions_of(copy_->leaves(parameter)) != first_versions_[parameter]) {
      fail("it wrote to the parameter \"", model_->master().parameters()[parameter].name,
           "\", which all replicas share; change weights between calls, or make it a buffer");
    }
  }
}

}  // namespace detddp::detail
