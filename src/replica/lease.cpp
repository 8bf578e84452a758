#include "replica/lease.h"

#include <c10/core/InferenceMode.h>

#include <optional>
#include <utility>

#include "reduce/summand.h"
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

}  // namespace

Lease::Lease(Model& model, std::size_t slot, bool eval_mode)
    : model_(&model), copy_(&model.copy(slot)) {
  const OutsideInferenceMode outside;
  const Master& master = model.master();
  if (copy_->is_master()) {
    first_buffers_ = copy_->lend_buffers();
    for (NamedTensor named : master.parameters().tensors) {
      master_gradients_.push_back(std::exchange(named.tensor.mutable_grad(), {}));
    }
  } else {
    copy_->follow_parameters(master);
    for (const NamedTensor& named : master.buffers().tensors) {
      first_buffers_.push_back(named.tensor);
    }
  }
  copy_->reset_buffers(first_buffers_);

  for (const NamedModule& layer : master.parts().modules) {
    master_modes_.push_back(layer.module->is_training());
  }
  copy_->set_modes(eval_mode ? std::vector<bool>(master_modes_.size()) : master_modes_);

  first_versions_.reserve(master.parameters().size());
  for (std::size_t parameter = 0; parameter < master.parameters().size(); ++parameter) {
    first_versions_.push_back(version_of(parameter));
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
    copy_->restore_buffers(first_buffers_);
    copy_->set_modes(master_modes_);
  }
}

std::int64_t Lease::version_of(std::size_t parameter) const {
  std::int64_t version = 0;
  for (const at::Tensor& leaf : copy_->leaves(parameter)) {
    version += leaf._version();
  }
  return version;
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

// By value, since batchnorm writes its statistics without touching their version counters.
bool Lease::changed_buffer(std::size_t index) const {
  return !same_bits(copy_->buffer(index), first_buffers_[index]);
}

void Lease::check_parameters() const {
  for (std::size_t parameter = 0; parameter < first_versions_.size(); ++parameter) {
    if (version_of(parameter) != first_versions_[parameter]) {
      fail("it wrote to the parameter \"", model_->master().parameters()[parameter].name,
           "\", which all replicas share; change weights between calls, or make it a buffer");
    }
  }
}

}  // namespace detddp::detail
