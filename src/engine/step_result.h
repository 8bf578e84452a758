#pragma once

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
  Totals totals;
  /// The called module, and then by name the others that any replica used.
  std::vector<OfModule> modules;
};

}  // namespace detddp::detail
