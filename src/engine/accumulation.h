#pragma once

#include <detddp/detail/nested.h>

#include <memory>
#include <optional>
#include <vector>

#include "engine/parameter_set.h"
#include "engine/totals.h"

namespace detddp::detail {

/// Summed gradients of one module, by parameter. They have memory of their own.
struct ModuleGradients {
  std::shared_ptr<const ParameterSet> originals;
  Tensors gradients;
};

/// The steps inside one `DetDDP::accumulate`.
struct Accumulation {
  void add(ModuleGradients step, double scale);
  /// A step without gradients, as for a held-out loss, is no part of a batch that has them.
  Totals& totals() { return with_gradients ? *with_gradients : without_gradients; }

  std::vector<ModuleGradients> modules;
  std::optional<Totals> with_gradients;
  Totals without_gradients;
};

// These work in place, on dense and on sparse gradients.
void scale_gradient(const at::Tensor& gradient, double scale);
/// `total` may be undefined.
void add_gradient(at::Tensor& total, at::Tensor term);

}  // namespace detddp::detail
