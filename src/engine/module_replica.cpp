#include "engine/module_replica.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "support/dense.h"

namespace detddp::detail {
namespace {

class GradientHook final : public torch::autograd::PostAccumulateGradHook {
 public:
  GradientHook(const ModuleReplica& copy, std::size_t parameter)
      : copy_(&copy), parameter_(parameter) {}

  void operator()(const at::Tensor& /*leaf*/) override {
    if (copy_->on_gradient) {
      copy_->on_gradient(parameter_);
    }
  }

 private:
  const ModuleReplica* copy_;
  std::size_t parameter_;
};

std::vector<Tensors> group(const std::vector<NamedTensor>& own, const UniqueTensors& of_master) {
  std::vector<Tensors> groups(of_master.size());
  for (std::size_t position = 0; position < own.size(); ++position) {
    Tensors& tensors = groups[of_master.index_of[position]];
    const at::Tensor& tensor = own[position].tensor;
    if (std::ranges::none_of(tensors, [&](const at::Tensor& t) { return t.is_same(tensor); })) {
      tensors.push_back(tensor);
    }
  }
  return groups;
}

bool same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.storage().is_alias_of(b.storage()) && a.storage_offset() == b.storage_offset() &&
         a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides();
}

}  // namespace

ModuleReplica::ModuleReplica(const Master& master, const DeviceParameters& mirror,
                             const ModuleParts& parts)
    : mirror_(&mirror),
      is_master_(parts.modules.front().module == master.root()),
      leaves_(group(parts.parameters, master.parameters())),
      buffers_(group(parts.buffers, master.buffers())) {
  for (const NamedModule& layer : parts.modules) {
    modules_.push_back(layer.module);
  }
  for (std::size_t parameter = 0; parameter < leaves_.size(); ++parameter) {
    for (const at::Tensor& leaf : leaves_[parameter]) {
      parameter_of_.emplace(leaf.unsafeGetTensorImpl(), parameter);
      if (!is_master_) {
        // The master's hooks run once, on the sum.
        torch::autograd::impl::clear_hooks(leaf);
      }
    }
    if (!is_master_ && leaves_[parameter].size() == 1) {
      torch::autograd::impl::set_post_acc_grad_hooks(
          leaves_[parameter].front(), std::make_unique<GradientHook>(*this, parameter));
    }
  }
  follow_parameters(master);
}

std::optional<std::size_t> ModuleReplica::parameter_of(const at::Tensor& leaf) const {
  const auto found = parameter_of_.find(leaf.unsafeGetTensorImpl());
  return found != parameter_of_.end() ? std::optional(found->second) : std::nullopt;
}

void ModuleReplica::follow_parameters(const Master& master) {
  for (std::size_t parameter = 0; parameter < leaves_.size(); ++parameter) {
    const at::Tensor& original = master.parameters()[parameter].tensor;
    for (const at::Tensor& leaf : leaves_[parameter]) {
      if (const at::Tensor& values = mirror_->parameters()[parameter]; !same_view(leaf, values)) {
        leaf.set_data(values.variable_data());
      }
      if (leaf.requires_grad() != original.requires_grad()) {
        leaf.set_requires_grad(original.requires_grad());
      }
    }
  }
}

std::vector<bool> ModuleReplica::modes() const {
  std::vector<bool> training;
  training.reserve(modules_.size());
  for (const ModulePtr& module : modules_) {
    training.push_back(module->is_training());
  }
  return training;
}

// train() reaches a module's children too, but they come later in the list and are put right then.
void ModuleReplica::set_modes(const std::vector<bool>& training) {
  for (std::size_t index = 0; index < modules_.size(); ++index) {
    if (modules_[index]->is_training() != training[index]) {
      modules_[index]->train(training[index]);
    }
  }
}

// Never a write in place: a graph may have saved the old value, and would refuse a changed one.
void ModuleReplica::bind_buffer(std::size_t index, const at::Tensor& data) {
  for (const at::Tensor& buffer : buffers_[index]) {
    buffer.set_data(data);
    buffer.unsafeGetTensorImpl()->set_version_counter(
        data.unsafeGetTensorImpl()->version_counter());
  }
}

void ModuleReplica::reset_buffers(std::span<const at::Tensor> values) {
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    const at::Tensor& value = values[index];
    // On a GPU, a copy costs less than waiting for a comparison.
    if (buffers_lent_ || !value.is_cpu() || buffer(index).strides() != value.strides() ||
        !same_bits(buffer(index), value)) {
      bind_buffer(index, value.variable_data().clone());
    }
  }
  buffers_lent_ = false;
}

Tensors ModuleReplica::lend_buffers() {
  Tensors lent;
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    lent.push_back(buffer(index).tensor_data());
  }
  buffers_lent_ = true;
  return lent;
}

void ModuleReplica::restore_buffers(std::span<const at::Tensor> lent) {
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    bind_buffer(index, lent[index]);
  }
  buffers_lent_ = true;
}

}  // namespace detddp::detail
