#include <detddp/batch.h>
#include <detddp/sampler.h>

#include "support/error.h"

namespace detddp {

BatchShape detail::batch_shape(const Job& job, std::int64_t size) {
  check_range("a batch's size", size, 1, DetSampler::kMaxBatch);
  return {.size = size, .replicas = job.replicas(), .ranks = job.local_ranks()};
}

StreamKey detail::batch_key(const Job& job) {
  return {.seed = job.seed(), .thread = lane("batch"), .epoch = current_generator()()};
}

Batch<torch::data::Example<>> scatter(const Job& job, const at::Tensor& data,
                                      const at::Tensor& target) {
  if (!data.defined() || !target.defined() || data.dim() == 0 || target.dim() == 0) {
    detail::fail("scatter: data and target must both be tensors with a batch dimension");
  }
  if (data.size(0) != target.size(0)) {
    detail::fail("scatter: data has ", data.size(0), " rows and target ", target.size(0),
                 "; give each one row for each sample");
  }
  if (at::GradMode::is_enabled() && (data.requires_grad() || target.requires_grad())) {
    detail::fail(
        "scatter: a tensor requires a gradient, which would not reach it; compute it inside the "
        "callback, or pass its detach()");
  }
  Batch<torch::data::Example<>> batch{detail::batch_shape(job, data.size(0)), {}};
  for (std::int64_t rank = batch.shape.ranks.begin; rank < batch.shape.busy_ranks().end; ++rank) {
    const Range rows = batch.shape.rows(rank);
    batch.shards.emplace_back(data.slice(0, rows.begin, rows.end).clone(),
                              target.slice(0, rows.begin, rows.end).clone());
  }
  return batch;
}

}  // namespace detddp
