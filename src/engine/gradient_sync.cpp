#include "engine/gradient_sync.h"

#include <utility>

namespace detddp::detail {

GradientSync::GradientSync(const ParameterSet& originals, std::string module_name,
                           DistContext& dist, std::int64_t bucket_bytes)
    : originals_(&originals), module_name_(std::move(module_name)), reducer_(dist, bucket_bytes) {}

void GradientSync::start(std::span<const Range> workers) {
  const UniqueTensors& parameters = originals_->parameters();
  bucketed_.assign(parameters.size(), std::nullopt);
  std::vector<TensorSpec> specs;
  specs.reserve(parameters.size());
  // Last parameter first: that is roughly the order in which backward delivers them.
  for (std::size_t parameter = parameters.size(); parameter-- > 0;) {
    const at::Tensor& tensor = parameters[parameter].tensor;
    if (tensor.requires_grad() && !originals_->has_sparse_gradient(parameter)) {
      bucketed_[parameter] = specs.size();
      specs.push_back(TensorSpec::like(tensor));
    }
  }
  reducer_.start(std::move(specs), workers);
}

std::string GradientSync::name_in_report(std::size_t parameter) const {
  return '"' + originals_->parameters()[parameter].name + "\" of model \"" + module_name_ + '"';
}

void GradientSync::add(std::size_t worker, std::int64_t rank, std::size_t parameter,
                       at::Tensor gradient, StepReport& report) {
  if (!gradient.defined()) {
    return;
  }
  const at::ScalarType type = sum_type(gradient.scalar_type());
  if (gradient.is_sparse()) {
    report.sparse_gradients.add(name_in_report(parameter), rank, gradient.to(type).coalesce());
  } else if (const auto index = bucketed_[parameter]) {
    reducer_.add(worker, *index, rank, std::move(gradient));
  } else {
    report.dense_gradients.add(name_in_report(parameter), rank, gradient.to(type));
  }
}

void GradientSync::mark_ready(std::size_t worker, std::size_t parameter) {
  if (const auto index = bucketed_[parameter]) {
    reducer_.mark_ready(worker, *index);
  }
}

Tensors GradientSync::take(StepReport& total) {
  const c10::Device device = originals_->device();
  Tensors gradients(bucketed_.size());
  for (std::size_t parameter = 0; parameter < gradients.size(); ++parameter) {
    at::Tensor& gradient = gradients[parameter];
    if (const auto index = bucketed_[parameter]) {
      gradient = reducer_.take(*index);
    }
    if (total.dense_gradients.empty() && total.sparse_gradients.empty()) {
      continue;
    }
    const std::string name = name_in_report(parameter);
    if (const at::Tensor dense = total.dense_gradients.take(name); dense.defined()) {
      const TensorSpec spec = TensorSpec::like(originals_->parameters()[parameter].tensor);
      gradient = spec.allocate(device).copy_(dense);
    }
    if (const at::Tensor sparse = total.sparse_gradients.take(name); sparse.defined()) {
      gradient = gradient.defined() ? gradient.add_(sparse.to(device)) : sparse.to(device).clone();
    }
  }
  return gradients;
}

}  // namespace detddp::detail
