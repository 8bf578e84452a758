#include <detddp/batch.h>
#include <detddp/sampler.h>

#include "support/error.h"

namespace detddp {

BatchShape detail::batch_shape(const Job& job, std::int64_t size) {
  check_range("a batch's size", size, 1, DetSampler::kMaxBatch);
  return {.size = size, .replicas = job.replicas(), .ranks = job.local_ranks()};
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
  return make_batch(job, data.size(0), [&](Range rows) {
    const auto cut = [&](const at::Tensor& whole) {
      return whole.detach().slice(0, rows.begin, rows.end).clone();
    };
    return torch::data::Example<>(cut(data), cut(target));
  });
}

}  // namespace detddp
