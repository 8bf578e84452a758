#include <detddp/data_loader.h>
#include <detddp/random_scope.h>

#include <algorithm>

#include "data/pipeline.h"
#include "data/sampler_state.h"
#include "job/thread_modes.h"
#include "support/error.h"
#include "support/variables.h"

namespace detddp::detail {
namespace {

constexpr std::int64_t kDefaultWorkersLimit = 4;

}  // namespace

struct LoaderCore::State {
  std::shared_ptr<JobState> job;
  Sampling sampling;
  std::shared_ptr<Member> member;
  // Of the loader's construction: with prefetch, a later moment's would depend on timing.
  ThreadModes modes;
  std::int64_t workers = 0;
  std::int64_t prefetch = 0;
  std::vector<LoadShard> datasets;

  std::uint64_t pass = 0;
  std::int64_t next_batch = 0;
  std::unique_ptr<BatchOrder> order;
  std::unique_ptr<Pipeline> pipeline;

  AnyShard load(std::size_t worker, std::int64_t batch, std::int64_t rank) const {
    try {
      const ThreadModes::Guard guard(modes);
      const RandomScope scope(job->generator("loader/" + member->name, rank, order->epoch()));
      scope.generator().seek(batch);
      return datasets[worker](order->indices(batch, order->shape(batch).rows(rank)));
    } catch (...) {
      throw ReplicaError(
          concat("DataLoader: the shard of rank ", rank, " in batch ", batch, " of epoch ",
                 order->epoch(), " failed to load: ", describe(std::current_exception())),
          rank, std::current_exception());
    }
  }
};

LoaderCore::LoaderCore(const DetSampler& sampler, const LoaderOptions& options,
                       std::optional<std::size_t> dataset_size,
                       const std::function<LoadShard()>& copy_dataset) {
  const std::shared_ptr<JobState>& job = sampler.state_->job;
  job->check_caller("make_data_loader");
  if (dataset_size && std::cmp_not_equal(*dataset_size, sampler.size())) {
    fail("make_data_loader: the data set has ", *dataset_size,
         " samples, but the sampler was made ", "for ", sampler.size(),
         "; give DetSampler the data set's size");
  }
  const std::int64_t workers =
      integer_variable("DETDDP_WORKERS", 0, JobOptions::kMaxThreads)
          .value_or(options.workers().value_or(std::min(job->threads(), kDefaultWorkersLimit)));
  check_range("make_data_loader: workers", workers, 0, JobOptions::kMaxThreads);
  const std::int64_t prefetch = options.prefetch().value_or(std::clamp<std::int64_t>(
      (workers / job->ranks().size()) + 1, 2, LoaderOptions::kMaxPrefetch));
  check_range("make_data_loader: prefetch", prefetch, 1, LoaderOptions::kMaxPrefetch);

  state_ =
      std::make_unique<State>(job, sampler.state_->sampling, job->enrol("loader", options.name()),
                              ThreadModes(job->options().intra_op_threads()), workers, prefetch);
  for (std::int64_t copy = 0; copy < std::max<std::int64_t>(workers, 1); ++copy) {
    // The number of copies is layout, so none may draw from the caller's stream.
    const RandomScope scope(job->generator("copy"));
    state_->datasets.push_back(copy_dataset());
  }
}

LoaderCore::~LoaderCore() = default;

std::uint64_t LoaderCore::start(std::int64_t epoch, std::int64_t first_batch) {
  State& state = *state_;
  state.job->check_caller("DataLoader::epoch");
  state.sampling.check_position("DataLoader::epoch", epoch, first_batch);
  stop(state.pass);
  state.order = std::make_unique<BatchOrder>(state.sampling, epoch);
  state.next_batch = first_batch;
  if (state.workers > 0) {
    state.pipeline = std::make_unique<Pipeline>(
        *state.order, Range{first_batch, state.sampling.batches()}, state.workers, state.prefetch,
        std::bind_front(&State::load, &state));
  }
  return ++state.pass;
}

std::optional<Batch<AnyShard>> LoaderCore::next(std::uint64_t pass) {
  State& state = *state_;
  if (pass != state.pass || !state.order) {
    fail("DataLoader: this pass ended when epoch() was called again; to read two passes at once, ",
         "make two loaders");
  }
  if (state.next_batch == state.sampling.batches()) {
    return std::nullopt;
  }
  const std::int64_t index = state.next_batch++;
  Batch<AnyShard> batch{state.order->shape(index), {}};
  if (state.pipeline) {
    batch.shards = state.pipeline->take();
  } else {
    const Range ranks = batch.shape.busy_ranks();
    for (std::int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
      batch.shards.push_back(state.load(0, index, rank));
    }
  }
  return batch;
}

void LoaderCore::stop(std::uint64_t pass) noexcept {
  if (pass == state_->pass) {
    state_->pipeline.reset();
    state_->order.reset();
  }
}

}  // namespace detddp::detail
