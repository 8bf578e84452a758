#pragma once

// The only place that writes a wrapped module's `.grad`, buffers, metrics and stream position. A
// step that fails before it gets here leaves no mark.

#include "engine/step_result.h"

namespace detddp::detail {

/// Inside an accumulation, the gradients go to that in place of `.grad`.
void commit(StepResult result);

/// Writes the gradient of the total loss over the total count.
void commit(ReplicatedModule& module, Accumulation accumulation);

}  // namespace detddp::detail
