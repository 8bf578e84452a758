#include <detddp/batch.h>
#include <detddp/digest.h>
#include <detddp/sampler.h>

#include "data/scatter.h"
#include "support/error.h"

namespace detddp {
namespace {

using Example = torch::data::Example<>;

BatchShape shape_for(detail::Runtime& job, std::int64_t size) {
  detail::check_range("a batch's size", size, 1, DetSampler::kMaxBatch);
  return {.size = size, .replicas = job.options().replicas(), .ranks = job.dist().ranks()};
}

Batch<std::vector<at::Tensor>> cut_rows(detail::Runtime& job,
                                        const std::vector<at::Tensor>& tensors) {
  if (tensors.empty() || std::ranges::any_of(tensors, [](const at::Tensor& tensor) {
        return !tensor.defined() || tensor.dim() == 0;
      })) {
    detail::fail("scatter: give one or more tensors, each with a batch dimension");
  }
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].size(0) != tensors[0].size(0)) {
      detail::fail("scatter: data has ", tensors[0].size(0), " rows and ",
                   tensors.size() == 2 ? "target" : detail::concat("tensor ", index, " has"), " ",
                   tensors[index].size(0), "; give each one row for each sample");
    }
    if (at::GradMode::is_enabled() && tensors[index].requires_grad()) {
      detail::fail(
          "scatter: a tensor requires a gradient, which would not reach it; compute it inside the "
          "callback, or pass its detach()");
    }
  }
  Batch<std::vector<at::Tensor>> batch{shape_for(job, tensors[0].size(0)), {}};
  for (std::int64_t rank = batch.shape.ranks.begin; rank < batch.shape.busy_ranks().end; ++rank) {
    const Range rows = batch.shape.rows(rank);
    std::ranges::transform(
        tensors, std::back_inserter(batch.shards.emplace_back()),
        [&](const at::Tensor& tensor) { return tensor.slice(0, rows.begin, rows.end).clone(); });
  }
  return batch;
}

Batch<Example> cut_example(detail::Runtime& job, const at::Tensor& data, const at::Tensor& target) {
  return detail::convert_shards(cut_rows(job, {data, target}), [](std::vector<at::Tensor>& parts) {
    return Example(std::move(parts[0]), std::move(parts[1]));
  });
}

}  // namespace

BatchShape detail::batch_shape(const Job& job, std::int64_t size) {
  return shape_for(*Runtime::of(job), size);
}

StreamKey detail::batch_key(const Job& job) {
  return {.seed = job.seed(), .thread = lane("batch"), .epoch = current_generator()()};
}

// A stock loader may give each process a slice, and most of the batch would then go unused.
Batch<Example> detail::scatter_example(Runtime& job, const Example& whole) {
  if (!job.process_group().alone()) {
    job.process_group().compare(
        {"a stock batch"}, {{"the batch", digest({whole.data, whole.target})}},
        "give every process the global batch, as SamplerOptions().global_view(true) does");
  }
  return cut_example(job, whole.data, whole.target);
}

Batch<Example> scatter(const Job& job, const at::Tensor& data, const at::Tensor& target) {
  return cut_example(*detail::Runtime::of(job), data, target);
}

Batch<Example> detail::scatter_example(const Job& job, const Example& whole) {
  return scatter_example(*Runtime::of(job), whole);
}

Batch<std::vector<at::Tensor>> scatter(const Job& job, const std::vector<at::Tensor>& tensors) {
  return cut_rows(*detail::Runtime::of(job), tensors);
}

}  // namespace detddp
