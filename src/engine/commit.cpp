#include "engine/commit.h"

#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "device/foreach.h"

namespace detddp::detail {
namespace {

at::Tensor through_hooks(const at::Tensor& parameter, at::Tensor gradient) {
  const auto& hooks = torch::autograd::impl::hooks(parameter);
  for (const auto& hook : hooks) {
    gradient = (*hook)({gradient}).front();
  }
  // What a hook returns may be shared, or have other strides.
  return hooks.empty() || gradient.is_sparse() ? gradient
                                               : at::empty_like(parameter).copy_(gradient);
}

// Adds the gradients, times `scale` and through the parameters' hooks, to `.grad`. Returns the
// parameters that got one. All hooks run first, so that one which throws leaves no gradient.
Tensors write_gradients(std::vector<ModuleGradients> modules, double scale) {
  Tensors written;
  Tensors terms;
  for (auto& [originals, gradients] : modules) {
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      at::Tensor gradient = std::move(gradients[index]);
      const at::Tensor& parameter = originals->parameters()[index].tensor;
      if (!gradient.defined() || !parameter.requires_grad()) {
        continue;
      }
      scale_gradient(gradient, scale);
      if (gradient.dtype() != parameter.dtype()) {
        gradient = gradient.to(parameter.scalar_type());
      }
      terms.push_back(through_hooks(parameter, std::move(gradient)));
      written.push_back(parameter);
    }
  }
  for (std::size_t index = 0; index < written.size(); ++index) {
    add_gradient(written[index].mutable_grad(), std::move(terms[index]));
  }
  return written;
}

// Last of all, since such a hook often steps an optimizer.
void run_post_accumulate_hooks(const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) {
    if (const auto& hook = torch::autograd::impl::post_acc_grad_hooks(parameter)) {
      (*hook)(parameter);
    }
  }
}

// No version is bumped, since a batchnorm layer of the module's own would not bump one.
void write_buffers(const std::vector<BufferUpdate>& updates) {
  std::vector<TensorCopy> copies;
  for (const auto& [buffer, value, in_place] : updates) {
    if (in_place) {
      copies.push_back({value, buffer});
    } else {
      buffer.set_data(value.to(buffer.device()).clone(at::MemoryFormat::Contiguous));
    }
  }
  copy_tensors(copies);
}

}  // namespace

void commit(StepResult result) {
  const at::NoGradGuard no_grad;
  const StepOptions& options = result.options;
  ReplicatedModule& called = *result.modules.front().module;

  if (options.gradients) {
    for (const auto& [module, gradients, buffers] : result.modules) {
      module->note_backward(gradients);
    }
  }
  Tensors written;
  if (const auto divisor = options.loss_divisor) {
    std::vector<ModuleGradients> summed;
    for (auto& [module, gradients, buffers] : result.modules) {
      if (!gradients.empty()) {
        summed.push_back({module->originals(), std::move(gradients)});
      }
    }
    if (std::optional<Accumulation>& accumulation = called.accumulation()) {
      if (options.gradients && !accumulation->with_gradients) {
        accumulation->with_gradients.emplace();
      }
      (options.gradients ? accumulation->totals() : accumulation->without_gradients) +=
          result.totals;
      for (ModuleGradients& each : summed) {
        accumulation->add(std::move(each), *divisor);
      }
    } else if (result.totals.count > 0) {
      written = write_gradients(std::move(summed), *divisor / result.totals.count);
    }
    called.metrics() = std::move(result.totals.metrics);
  }

  if (options.buffers) {
    for (const auto& [module, gradients, buffers] : result.modules) {
      write_buffers(buffers);
      result.trace.add_buffers(module->name(), *module->originals());
    }
  }
  if (!options.resumes) {
    called.advance(options.training);
  }
  result.trace.write(called.position().steps);
  run_post_accumulate_hooks(written);
}

void commit(ReplicatedModule& module, Accumulation accumulation) {
  const at::NoGradGuard no_grad;
  Totals& totals = accumulation.totals();
  const Tensors written = totals.count > 0
                              ? write_gradients(std::move(accumulation.modules), 1 / totals.count)
                              : Tensors();
  module.metrics() = std::move(totals.metrics);
  run_post_accumulate_hooks(written);
}

}  // namespace detddp::detail
