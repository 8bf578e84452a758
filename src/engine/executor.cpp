#include "engine/executor.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <set>
#include <utility>

#include "engine/sync_batchnorm.h"
#include "ops/rejected_ops.h"
#include "support/error.h"
#include "support/wire.h"

namespace detddp::detail {
namespace {

constexpr std::int64_t kNoFailure = -1;

std::string explain(const std::exception_ptr& cause) {
  std::string message = describe(cause);
  if (message.find("Expected more than 1 value per channel") != std::string::npos) {
    message +=
        "; batchnorm cannot train on a shard of one sample, so use a larger batch, or "
        "Tail::Drop or Tail::Pad if this is an epoch's last";
  }
  return explain_rejection(message).value_or(message);
}

}  // namespace

Pass::Pass(ReplicatedModule& model, const StepOptions& options)
    : model_(&model),
      options_(options),
      trace_(model, options.what, options.shape, options.resumes),
      slots_(cut_into_slots()),
      own_sums_(&sums_of(model)) {
  tallies_.reserve(slots_.size());
  for (const Range& ranks : slots_) {
    tallies_.emplace_back(ranks.begin, model.job().options().replicas());
  }
  if (model.job().syncs_batchnorm()) {
    install_sync_batchnorm();
  }
  if (model.replicas_meet()) {
    meeting_.emplace(model.job().dist(), options.ranks, model.job().workers().concurrency(),
                     model.job().options().timeout());
  }
}

// A process without samples has one worker without ranks.
std::vector<Range> Pass::cut_into_slots() {
  const std::vector<Range>& local_devices = model_->job().dist().ranks_by_device();
  std::vector<Range> workers;
  for (std::size_t endpoint = 0; endpoint < local_devices.size(); ++endpoint) {
    const Range own = local_devices[endpoint];
    const Range busy{own.begin, std::clamp(options_.ranks.end, own.begin, own.end)};
    const std::int64_t count =
        std::max<std::int64_t>(workers.empty() ? 1 : 0, std::min(model_->seats(), busy.size()));
    for (std::int64_t index = 0; index < count; ++index) {
      workers.push_back(busy.part(index, count));
      seats_.push_back({endpoint, static_cast<std::size_t>(index)});
    }
  }
  return workers;
}

ModelSums& Pass::sums_of(ReplicatedModule& model) {
  const std::scoped_lock lock(mutex_);
  for (ModelSums& sums : sums_) {
    if (&sums.model() == &model) {
      return sums;
    }
  }
  model.prepare_call();
  return sums_.emplace_back(model, options_.gradients, options_.buffers, slots_);
}

CollectiveFingerprint Pass::call_of(const ModelSums& sums) const {
  Runtime& job = model_->job();
  if (job.process_group().alone()) {
    return {};
  }
  const BatchShape& shape = options_.shape;
  CollectiveFingerprint call = job.fingerprint(
      concat(options_.what, options_.gradients ? "" : " without gradients", " of model \"",
             sums.model().name(), "\" at step ", model_->position.steps, ", on ", shape.size,
             " samples, with trainable parameters ", sums.fingerprint()));
  call.weights = sums.model().master().spot_check(model_->position.steps);
  return call;
}

void Pass::run(Body body) {
  Runtime& job = model_->job();
  job.diagnostics().set_slice_unused(false);

  const CollectiveFingerprint call = call_of(*own_sums_);

  // One more thread sends buckets while backward goes on, unless the replicas need the transport.
  const bool overlap = !job.dist().is_single_device() && !meeting_;
  if (!overlap) {
    job.process_group().agree(call);
  }
  job.workers().run(std::ssize(slots_) + (overlap ? 1 : 0), [&](std::int64_t worker) {
    if (worker < std::ssize(slots_)) {
      run_worker(worker, body);
    } else {
      job.process_group().agree(call);
      Reducer::all_reduce(std::array{&own_sums_->reducer()});
    }
  });
  if (meeting_) {
    meeting_->rethrow_error();
  }
  if (!overlap) {
    Reducer::all_reduce(std::array{&own_sums_->reducer()});
  }
  for (const std::string& name : exchange_reports()) {
    sum_joined_model(name);
  }
}

void Pass::run_worker(std::size_t worker, Body body) {
  const Range ranks = slots_[worker];
  const c10::DeviceGuard guard(model_->job().dist().devices()[seats_[worker].endpoint]);
  if (meeting_ && ranks.empty()) {
    meeting_->join_without_replicas();
  }
  std::int64_t rank = ranks.begin;
  while (rank < ranks.end && take_turn(worker, rank, body)) {
    ++rank;
  }
  own_sums_->reducer().mark_all_ready(worker);
  if (std::cmp_less(worker, model_->job().workers().concurrency())) {
    own_sums_->reducer().sum_locally();
  }
}

bool Pass::take_turn(std::size_t worker, std::int64_t rank, Body body) {
  if (meeting_) {
    meeting_->enter();
  }
  std::exception_ptr error;
  try {
    ReplicaContext turn(*this, worker, rank);
    {
      const OperatorLog log(trace_.operator_file(rank));
      body(turn);
    }
    turn.finish();
  } catch (...) {
    error = std::current_exception();
  }
  const bool own_fault = !meeting_ || meeting_->leave(rank, error != nullptr);
  if (error && own_fault) {
    note({rank, explain(error), error});
  }
  return !error;
}

// A worker stops at its first failure only, so the lowest rank is the same on every layout.
void Pass::note(Failure failure) {
  const std::scoped_lock lock(mutex_);
  if (!failure_ || failure.rank < failure_->rank) {
    failure_ = std::move(failure);
  }
}

// Every process learns of any failure, the tally, and the other models that any replica used.
std::vector<std::string> Pass::exchange_reports() {
  Runtime& job = model_->job();
  NamedSums total(0, job.options().replicas());
  std::set<std::string> joined;
  if (job.process_group().alone()) {
    for (const ModelSums& sums : sums_) {
      joined.insert(sums.model().name());
    }
  } else {
    WireWriter report;
    report.integer(failure_ ? failure_->rank : kNoFailure).text(failure_ ? failure_->message : "");
    report.integer(std::ssize(sums_));
    for (const ModelSums& sums : sums_) {
      report.text(sums.model().name());
    }
    for (NamedSums& tally : std::exchange(tallies_, {})) {
      tally.write(report);
    }
    for (const std::string& message :
         job.process_group().all_gather({"the end of a pass"}, report.bytes())) {
      WireReader reader(message);
      Failure failure{reader.integer(), std::string(reader.text()), nullptr};
      if (failure.rank != kNoFailure) {
        note(std::move(failure));
        break;
      }
      for (std::int64_t models = reader.integer(); models > 0; --models) {
        joined.emplace(reader.text());
      }
      total.absorb(reader);
    }
  }
  if (failure_) {
    throw ReplicaError(
        concat(options_.what, ": replica ", failure_->rank, " failed: ", failure_->message),
        failure_->rank, failure_->cause);
  }

  for (NamedSums& tally : tallies_) {
    total.absorb(std::move(tally));
  }
  totals_ = std::move(total).finish();
  joined.erase(model_->name());
  return {joined.begin(), joined.end()};
}

void Pass::sum_joined_model(const std::string& name) {
  Runtime& job = model_->job();
  ModelSums& sums = sums_of(*ReplicatedModule::named(job, name));
  job.process_group().agree(call_of(sums));
  for (std::size_t worker = 0; worker < slots_.size(); ++worker) {
    sums.reducer().mark_all_ready(worker);
  }
  job.workers().run(std::min(job.workers().concurrency(), std::ssize(slots_)),
                    [&](std::int64_t /*worker*/) { sums.reducer().sum_locally(); });
  Reducer::all_reduce(std::array{&sums.reducer()});
}

Tensors Pass::take_gradients(ModelSums& sums) {
  Tensors gradients = sums.take_gradients(totals_);
  trace_.add_gradients(sums.model(), gradients);
  return gradients;
}

void Pass::commit() {
  const at::NoGradGuard no_grad;
  for (ModelSums& sums : sums_) {
    if (options_.buffers) {
      sums.write_buffers(totals_);
      trace_.add_buffers(sums.model());
    }
  }
  if (!options_.resumes) {
    model_->advance(options_.training);
  }
  trace_.write(totals_);
}

}  // namespace detddp::detail
