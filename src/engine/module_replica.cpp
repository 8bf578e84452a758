#include "engine/module_replica.h"

#include <ATen/TensorOperators.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <detddp/random_scope.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "engine/tensor_spec.h"
#include "support/dense.h"
#include "support/error.h"
#include "trace/operator_log.h"

namespace detddp::detail {
namespace {

class GradientHook final : public torch::autograd::PostAccumulateGradHook {
 public:
  GradientHook(const std::function<void(std::size_t)>& hook, std::size_t parameter)
      : hook_(&hook), parameter_(parameter) {}

  void operator()(const at::Tensor& /*leaf*/) override {
    if (*hook_) {
      (*hook_)(parameter_);
    }
  }

 private:
  const std::function<void(std::size_t)>* hook_;
  std::size_t parameter_;
};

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

std::vector<Tensors> group_by_original(const std::vector<NamedTensor>& own,
                                       const UniqueTensors& originals) {
  std::vector<Tensors> groups(originals.size());
  for (std::size_t position = 0; position < own.size(); ++position) {
    Tensors& tensors = groups[originals.index_of[position]];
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

ModuleReplica::ModuleReplica(ModuleAdapter& original, const ParameterSet& originals,
                             const DeviceParameters& values, std::unique_ptr<ModuleAdapter> copy)
    : original_(&original),
      originals_(&originals),
      values_(&values),
      copy_(std::move(copy)),
      leaves_(group_by_original(module().parameters(), originals.parameters())),
      is_private_(leaves_.size()),
      buffers_(originals, group_by_original(module().buffers(), originals.buffers())) {
  for (std::size_t parameter = 0; parameter < leaves_.size(); ++parameter) {
    for (const at::Tensor& leaf : leaves_[parameter]) {
      parameter_of_.emplace(leaf.unsafeGetTensorImpl(), parameter);
      if (!is_original()) {
        views_.add(leaf, originals.parameters()[parameter].tensor, values.parameters[parameter]);
        // A factory may have registered the user's hooks, which run once, on the sum.
        torch::autograd::impl::clear_hooks(leaf);
        torch::autograd::impl::set_post_acc_grad_hooks(
            leaf, leaves_[parameter].size() == 1
                      ? std::make_unique<GradientHook>(gradient_hook_, parameter)
                      : nullptr);
      }
    }
  }
  for (std::size_t buffer = 0; buffer < buffers_.size(); ++buffer) {
    views_.add(buffers_[buffer], originals.buffers()[buffer].tensor, values.buffers[buffer]);
  }
  follow_parameters();
}

std::optional<std::size_t> ModuleReplica::parameter_of(const at::Tensor& leaf) const {
  const auto found = parameter_of_.find(leaf.unsafeGetTensorImpl());
  return found != parameter_of_.end() ? std::optional(found->second) : std::nullopt;
}

void ModuleReplica::follow_parameters() {
  views_.refresh();
  for (std::size_t parameter = 0; parameter < leaves_.size(); ++parameter) {
    const at::Tensor& original = originals_->parameters()[parameter].tensor;
    for (const at::Tensor& leaf : leaves_[parameter]) {
      if (const at::Tensor& values = values_->parameters[parameter];
          !is_private_[parameter] && !same_view(leaf, values)) {
        leaf.set_data(values.variable_data());
      }
      if (leaf.requires_grad() != original.requires_grad()) {
        leaf.set_requires_grad(original.requires_grad());
      }
    }
  }
}

void ModuleReplica::reset_buffers() {
  Tensors initial = values_->buffers;
  for (const std::size_t parameter : buffers_.parameters()) {
    initial.push_back(values_->parameters[parameter]);
  }
  buffers_.reset(std::move(initial));
}

void ModuleReplica::allow_writes(std::size_t parameter) {
  if (!is_private_[parameter]) {
    is_private_[parameter] = true;
    buffers_.add_parameter(parameter, leaves_[parameter]);
  }
}

void ModuleReplica::swap_state(const at::Tensor& parameter, AutogradState& state) {
  torch::autograd::AutogradMeta& meta =
      *torch::autograd::impl::materialize_autograd_meta(parameter);
  std::swap(parameter.mutable_grad(), state.gradient);
  std::swap(meta.hooks_, state.hooks);
  std::swap(meta.post_acc_grad_hooks_, state.post_accumulate_hook);
}

void ModuleReplica::repeat(c10::function_ref<void(ModuleAdapter&)> change,
                           const std::vector<WriteJournal::Write>& written) {
  const OutsideInferenceMode outside;
  const OperatorLog mute;
  const RandomScope own_stream(StreamKey{});
  follow_parameters();
  reset_buffers();
  WriteJournal journal;
  const auto undo = c10::make_scope_exit([&] {
    module().take_assigned_buffers();
    journal.undo([&](const WriteJournal::Write& write) {
      return std::ranges::find(written, write.storage, &WriteJournal::Write::storage) !=
                 written.end() ||
             std::ranges::any_of(values_->parameters, [&](const at::Tensor& parameter) {
               return overlap(write.memory, memory_of(parameter));
             });
    });
  });
  const OperatorListener::Scope scope(&journal);
  change(module());
}

void ModuleReplica::begin(const std::vector<bool>& modes) {
  const OutsideInferenceMode outside;
  if (is_original()) {
    original_modes_ = original_->modes();
    original_buffers_ = buffers_.save();
    for (const NamedTensor& parameter : originals_->parameters()) {
      swap_state(parameter.tensor, original_states_.emplace_back());
    }
    buffers_.reset(original_buffers_);
  } else {
    follow_parameters();
    reset_buffers();
  }
  marks_.clear();
  while (marks_.size() < leaves_.size()) {
    marks_.push_back(mark_of(marks_.size()));
  }
  module().set_modes(modes);
}

void ModuleReplica::adopt_assigned_buffers() {
  const OutsideInferenceMode outside;
  for (const auto& [position, value] : module().take_assigned_buffers()) {
    buffers_.assign(originals_->buffers().index_of[position], value);
  }
}

void ModuleReplica::end() {
  const OutsideInferenceMode outside;
  module().take_assigned_buffers();
  gradient_hook_ = nullptr;
  for (Tensors& leaves : leaves_) {
    for (at::Tensor& leaf : leaves) {
      leaf.mutable_grad().reset();
    }
  }
  if (is_original()) {
    for (std::size_t parameter = 0; parameter < original_states_.size(); ++parameter) {
      swap_state(leaves_[parameter].front(), original_states_[parameter]);
    }
    original_states_.clear();
    buffers_.restore(std::exchange(original_buffers_, {}));
    original_->set_modes(original_modes_);
  }
}

void ModuleReplica::set_gradient_hook(std::function<void(std::size_t parameter)> hook) {
  gradient_hook_ = std::move(hook);
}

bool ModuleReplica::has_gradients() const {
  return std::ranges::any_of(leaves_, [](const Tensors& leaves) {
    return std::ranges::any_of(leaves,
                               [](const at::Tensor& leaf) { return leaf.grad().defined(); });
  });
}

at::Tensor ModuleReplica::take_gradient(std::size_t parameter) {
  at::Tensor total;
  for (at::Tensor& leaf : leaves_[parameter]) {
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

ModuleReplica::Mark ModuleReplica::mark_of(std::size_t parameter) const {
  const at::Tensor& leaf = leaves_[parameter].front();
  Mark mark{sum_of_versions(leaves_[parameter]), leaf.const_data_ptr(), 0};
  if (leaf.is_cpu() && leaf.numel() > 0) {
    std::memcpy(&mark.first_bytes, mark.memory,
                std::min(leaf.itemsize(), sizeof(mark.first_bytes)));
  }
  return mark;
}

bool ModuleReplica::was_rebound(std::size_t parameter) const {
  return !is_private_[parameter] &&
         leaves_[parameter].front().const_data_ptr() != marks_[parameter].memory;
}

std::optional<std::size_t> ModuleReplica::changed_parameter() const {
  for (std::size_t parameter = 0; parameter < marks_.size(); ++parameter) {
    if (!is_private_[parameter] &&
        mark_of(parameter).first_bytes != marks_[parameter].first_bytes) {
      return parameter;
    }
  }
  return std::nullopt;
}

void ModuleReplica::check_shared_tensors() const {
  if (buffers_.initial_was_written()) {
    fail(
        "a callback changed the wrapped module's own buffers; call replica->forward, not the "
        "module that you wrapped");
  }
  for (std::size_t parameter = 0; parameter < marks_.size(); ++parameter) {
    if (was_rebound(parameter) || (!is_private_[parameter] && sum_of_versions(leaves_[parameter]) !=
                                                                  marks_[parameter].versions)) {
      const std::string& name = originals_->parameters()[parameter].name;
      fail("it wrote to the parameter \"", name, "\", which all replicas share; change weights ",
           "between calls, or allow it with DetDDPOptions().combine(\"", name, "\", rule)");
    }
  }
}

}  // namespace detddp::detail
