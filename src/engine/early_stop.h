#pragma once

#include "engine/replicated_module.h"

namespace detddp::detail {

/// Called before each training step. Ends the job and throws `StopRequested` once the process has
/// taken as many as DETDDP_STOP_AFTER says, over all its modules and jobs.
void stop_if_asked(const ReplicatedModule& module);

}  // namespace detddp::detail
