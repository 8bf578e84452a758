#pragma once

#include <detddp/job.h>

#include <cstdint>

#include "distributed/dist_context.h"
#include "support/fields.h"

namespace detddp::detail {

/// The options with the environment's overrides. Throws `Error` if one is out of range.
JobOptions checked_options(JobOptions options);

/// The options that decide the bits.
Fields recipe_fields(const JobOptions& options);

/// Connects to the job's other processes, checks that all have one recipe and kind of machine, and
/// shares out ranks and GPUs.
DistContext join_job(const JobOptions& options);

}  // namespace detddp::detail
