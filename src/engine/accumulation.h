#pragma once

#include <detddp/detail/nested.h>
#include <detddp/metrics.h>

#include <memory>
#include <vector>

#include "engine/parameter_set.h"

namespace detddp::detail {

/// Summed gradients of one module, by parameter. They have memory of their own.
struct ModuleGradients {
  std::shared_ptr<const ParameterSet> originals;
  Tensors gradients;
};

/// The totals of the steps inside one `DetDDP::accumulate`.
struct Accumulation {
  void add(ModuleGradients step, double scale);

  std::vector<ModuleGradients> modules;
  double loss = 0;
  double count = 0;
  Metrics metrics;
};

// These work in place, on dense and on sparse gradients.
void scale_gradient(const at::Tensor& gradient, double scale);
/// `total` may be undefined.
void add_gradient(at::Tensor& total, at::Tensor term);

}  // namespace detddp::detail
