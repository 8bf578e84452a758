#pragma once

#include <detddp/metrics.h>

#include <memory>
#include <vector>

#include "engine/step.h"

namespace detddp::detail {

/// What a step has computed, the same in every process. No module has been changed yet.
struct StepResult {
  struct OfModule {
    std::shared_ptr<ReplicatedModule> module;
    /// By parameter, or empty if there are none to write.
    Tensors gradients;
    std::vector<BufferUpdate> buffers;
  };

  StepOptions options;
  StepTrace trace;
  /// The loss summed over all items, and their number.
  double loss = 0;
  double count = 0;
  Metrics metrics;
  /// The called module, and then by name the others that any replica used.
  std::vector<OfModule> modules;
};

}  // namespace detddp::detail
