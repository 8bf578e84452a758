#pragma once

#include "engine/trial.h"

namespace detddp::detail {

/// Before a step: for each module of the call that is due, compares a copy with the wrapped module
/// on this process's first shard. Where they differ, the replicas use the wrapped module from then
/// on.
///
/// Returns why the step must fail, if it must. That is not thrown, since the other processes have
/// to hear of it.
std::optional<std::string> check_copies(ReplicatedModule& called, const StepOptions& options,
                                        Trial::Callback callback);

}  // namespace detddp::detail
