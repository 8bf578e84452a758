#include "engine/step_agreement.h"

#include <utility>

#include "engine/nccl_reports.h"
#include "support/error.h"
#include "trace/hasher.h"

namespace detddp::detail {
namespace {

bool can_be_steady(const Step& step) {
  Runtime& runtime = step.module().runtime();
  const StepOptions& options = step.options();
  const std::int64_t replicas = runtime.options().replicas();
  // Every rank must have samples, and for a gather as many, or the sizes of transfers would vary.
  return runtime.dist().uses_nccl() && !runtime.options().lockstep() &&
         runtime.diagnostics().trace() == nullptr && options.loss_divisor && options.gradients &&
         options.shape.size >= replicas &&
         (!step.module().gathers() || options.shape.size % replicas == 0);
}

}  // namespace

StepAgreement::StepAgreement(Step& step) : step_(&step), runtime_(&step.module().runtime()) {
  if (runtime_->process_group().alone()) {
    return;
  }
  ReplicatedModule& module = step.module();
  const std::string buckets = digest_of_buckets(module);
  if (can_be_steady(step)) {
    history_ = &module.steady_state(concat(buckets, step.options().by_samples));
    form_ = history_->form();
  }
  runtime_->dist().set_steady(form_ != nullptr);
  call_ = fingerprint(module, buckets);
}

// It covers whatever decides the sizes of the buckets, which travel unchecked.
std::string StepAgreement::digest_of_buckets(ReplicatedModule& module) const {
  Hasher buckets;
  for (const auto& [name, parameter] : module.originals()->parameters()) {
    buckets.integer(step_->options().gradients && parameter.requires_grad() ? 1 : 0)
        .bytes(std::as_bytes(std::span(parameter.strides())));
  }
  for (const Reducer* reducer : step_->reducers_of(module)) {
    for (const TensorSpec& spec : reducer->plan().specs) {
      buckets.integer(spec.count()).integer(size_of(spec.sum_type()));
    }
  }
  return buckets.hex().substr(0, 12);
}

CollectiveFingerprint StepAgreement::fingerprint(ReplicatedModule& module,
                                                 const std::string& buckets) const {
  const StepOptions& options = step_->options();
  const std::uint64_t steps = step_->module().position().steps;
  CollectiveFingerprint call = runtime_->fingerprint(
      concat(options.what, options.gradients ? "" : " without gradients", " of model \"",
             module.name(), "\" at step ", steps, ", on ", options.shape.size,
             " samples, with trainable parameters ", buckets));
  if (runtime_->dist().is_steady()) {
    // The loader has not compared these, and the weights' spots travel in the reports.
    call.what += concat(", in batch ", options.shape.index, " of epoch ", options.shape.epoch);
  } else {
    call.weights = module.originals()->spot_check(steps);
  }
  return call;
}

void StepAgreement::begin() const {
  if (form_ == nullptr) {
    runtime_->process_group().agree(call_);
  } else {
    runtime_->process_group().skip(call_);
  }
}

void StepAgreement::begin(ReplicatedModule& other) const {
  if (!runtime_->process_group().alone()) {
    runtime_->process_group().agree(fingerprint(other, digest_of_buckets(other)));
  }
}

// In a steady step, the other processes are waiting in a collective that will not come.
void StepAgreement::check_collectives() const {
  if (step_->group() == nullptr) {
    return;
  }
  try {
    step_->group()->rethrow_error();
    if (const auto failure = first_failure(step_->reports()); failure && form_ != nullptr) {
      throw ReplicaError(failure->describe(step_->options().what), failure->rank, failure->cause);
    }
  } catch (const ReplicaError& error) {
    if (form_ == nullptr) {
      throw;
    }
    throw ReplicaError(runtime_->dist().leave_steady_job(error.what()), error.rank(),
                       error.cause());
  }
}

StepReport StepAgreement::end(ReducerSet& reducers, Totals& totals) const {
  if (form_ == nullptr) {
    reducers.send_rest();
  } else if (std::optional<StepReport> report = end_steady(reducers, totals)) {
    return std::move(*report);
  }
  return end_in_lockstep(reducers, totals);
}

void StepAgreement::abandon(const std::exception_ptr& error) const {
  if (runtime_->dist().is_steady()) {
    runtime_->dist().leave_steady_job(
        concat("process ", runtime_->process_group().process(), " failed: ", describe(error)));
  }
}

// Returns nothing if no process had the agreed form.
std::optional<StepReport> StepAgreement::end_steady(ReducerSet& reducers, Totals& totals) const {
  const at::NoGradGuard no_grad;
  const StepOptions& options = step_->options();
  const ReplicatedModule& module = step_->module();
  reducers.sum_rest();
  NcclReports::Own own{call_, module.originals()->spots(module.position().steps),
                       reducers.missing()};
  if (step_->group() != nullptr) {
    own.call.what += ", after the collectives " + step_->group()->digest();
  }
  NcclReports reports(runtime_->dist(), *form_, step_->reports(), own, options.what);
  reducers.send_rest(reports.transfers());
  reports.start_download();
  if (!reports.fit()) {
    reports.wait();
    runtime_->dist().set_steady(false);
    return std::nullopt;
  }

  if (!own.missing.empty()) {
    reducers.merge_missing(reports.missing());
  }
  const Lazy<Totals> all = reports.totals(options.shape.size);
  totals = {Lazy<double>::from([all] { return all.get().loss.get(); }),
            options.by_samples ? static_cast<double>(options.shape.size) : all.get().count,
            Lazy<Metrics>::from([all] { return all.get().metrics.get(); })};
  return reports.state();
}

StepReport StepAgreement::end_in_lockstep(ReducerSet& reducers, Totals& totals) const {
  const StepOptions& options = step_->options();
  // Without a loss to send, nothing else would make the host wait.
  reducers.agree_on_missing(options.loss_divisor || runtime_->options().lockstep());
  const bool is_regular = step_->group() == nullptr || step_->group()->is_regular();
  const std::optional<StepForm> own_form =
      history_ != nullptr && is_regular ? NcclReports::form_of(step_->reports()) : std::nullopt;

  StepReport report = all_reduce_reports(std::move(step_->reports()), runtime_->process_group(),
                                         runtime_->options().replicas());
  if (history_ != nullptr) {
    // A loop that catches a failure will expect to catch the next.
    report.failure || !report.other_modules.empty() ? history_->observe({}) : observe(own_form);
  }
  if (const auto& failure = report.failure) {
    throw ReplicaError(failure->describe(options.what), failure->rank, failure->cause);
  }
  const at::NoGradGuard no_grad;
  totals = Totals::take(report, options.what, options.shape.size, runtime_->dist().devices());
  return report;
}

void StepAgreement::observe(const std::optional<StepForm>& own) const {
  WireWriter writer;
  if (own) {
    writer.integer(own->report_bytes).text(own->states[0].message).integer(own->states[0].bytes);
  }
  StepForm form;
  for (const std::string& message :
       runtime_->process_group().all_gather({"the form of a step"}, writer.bytes())) {
    if (message.empty()) {
      history_->observe({});
      return;
    }
    WireReader reader(message);
    form.report_bytes = std::max(form.report_bytes, reader.integer());
    form.states.push_back({std::string(reader.text()), reader.integer()});
  }
  history_->observe(std::move(form));
}

}  // namespace detddp::detail
