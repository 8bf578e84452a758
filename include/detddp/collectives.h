#pragma once

// Collectives for your own tensors. They work over replicas, not processes, so that their results
// do not depend on the layout. Every process calls them in the same order, on the job's thread.
// `values` holds one tensor for each of `job.local_ranks()`, and an undefined one is missing.
// Results are on the job's device, and carry no gradient. If one process passes bad arguments, all
// throw `Error`.

#include <ATen/core/Tensor.h>
#include <detddp/job.h>

#include <cstdint>
#include <vector>

namespace detddp {

/// The sum over all replicas, in the fixed order, or an undefined tensor if all are missing.
/// Half precision is summed in float32 and rounded once. Integers and bools give int64.
at::Tensor sum(const Job& job, at::TensorList values);

/// `sum` over the number of values that are not missing. For floating-point tensors.
at::Tensor mean(const Job& job, at::TensorList values);

/// A copy of every replica's value, by rank. Shapes and dtypes may differ.
std::vector<at::Tensor> all_gather(const Job& job, at::TensorList values);

/// A copy of the `value` of the process that computes `rank`. The others' is ignored.
at::Tensor broadcast(const Job& job, const at::Tensor& value, std::int64_t rank = 0);

/// Returns once every process has called it. On GPUs it also waits for the gradients of earlier
/// steps, and throws their fault, so call it before you export weights by your own means.
void barrier(const Job& job);

}  // namespace detddp
