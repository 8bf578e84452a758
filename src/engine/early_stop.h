#pragma once

#include "engine/replicated_module.h"

namespace detddp::detail {

/// Called before each training step. Ends the job and throws `StopRequested` once the process has
/// taken as many as DETDDP_STOP_AFTER says, over all its modules and jobs. After
/// DETDDP_KILL_AFTER, it kills the process.
void stop_if_asked(const ReplicatedModule& module);

/// Tells `verify`, if it runs this program, that a kill before the next step would find a
/// checkpoint.
void note_save();

}  // namespace detddp::detail
