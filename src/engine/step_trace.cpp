#include "engine/step_trace.h"

#include <detddp/digest.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

constexpr std::string_view kKeyStart = "trace/";

}  // namespace

std::string trace_key(const char* stage, std::int64_t rank) {
  return concat(kKeyStart, stage, "/", rank);
}

StepTrace::StepTrace(const ReplicatedModule& model, const char* call, const BatchShape& shape,
                     const std::optional<StreamPosition>& resumes)
    : model_(&model), trace_(model.job().diagnostics().trace()) {
  if (trace_ == nullptr) {
    return;
  }
  trace_->between_calls.reset();
  const StreamPosition position = resumes.value_or(model.position);
  record_ = {call,
             model.name(),
             static_cast<std::int64_t>(position.steps),
             static_cast<std::int64_t>(position.evaluations),
             shape.epoch,
             shape.index};
  if (!resumes) {
    record_.stages["main stream"]["draws"] = concat(model.job().rng().main().draws());
    for (const auto& [name, tensor] : model.master().parameters().tensors) {
      add("weights", model, name, tensor);
    }
  }
}

std::optional<std::filesystem::path> StepTrace::operator_file(std::int64_t rank) const {
  if (trace_ == nullptr || !trace_->logs_operators()) {
    return std::nullopt;
  }
  return trace_->operator_file(record_.place_of_replicas(), concat("rank ", rank));
}

void StepTrace::add(const char* stage, const ReplicatedModule& model, const std::string& name,
                    const at::Tensor& tensor) {
  if (trace_ != nullptr && trace_->writes() && tensor.defined()) {
    record_.stages[stage][&model == model_ ? name : concat("model ", model.name(), ": ", name)] =
        digest(tensor);
  }
}

void StepTrace::add_gradients(const ReplicatedModule& model, const Tensors& gradients) {
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    add("gradients", model, model.master().parameters()[index].name, gradients[index]);
  }
}

void StepTrace::add_buffers(const ReplicatedModule& model) {
  for (const auto& [name, tensor] : model.master().buffers().tensors) {
    add("buffers", model, name, tensor);
  }
}

void StepTrace::write(const Totals& totals) {
  if (trace_ == nullptr || !trace_->writes()) {
    return;
  }
  for (const auto& [key, value] : totals) {
    if (key.starts_with(kMetricKeyStart)) {
      add("metrics", *model_, key.substr(kMetricKeyStart.size()), value);
    } else if (key.starts_with(kKeyStart)) {
      const std::size_t slash = key.rfind('/');
      const auto text = elements<const char>(value);
      record_.stages[key.substr(kKeyStart.size(), slash - kKeyStart.size())][key.substr(slash + 1)]
          .assign(text.begin(), text.end());
    }
  }
  trace_->add_call(record_);

  // The others depend on the layout, such as those that cut a batch into this process's shards.
  const CallRecord next{.model = model_->name(),
                        .step = static_cast<std::int64_t>(model_->position.steps)};
  if (const auto file = trace_->operator_file(next.place_of_weights(), "the job's thread")) {
    trace_->between_calls.emplace(file, /*only_in_place=*/true);
  }
}

void stop_if_asked(const ReplicatedModule& model) {
  static std::int64_t steps_begun = 0;
  Runtime& job = model.job();
  const std::optional<std::int64_t> limit = job.stop_after();
  if (!limit || steps_begun++ < *limit) {
    return;
  }
  StepTrace(model, "end", {}).write({});
  job.process_group().agree({"DETDDP_STOP_AFTER"});
  if (job.process_group().process() == 0) {
    std::cerr << concat("detddp: stopping after ", *limit, " steps, as DETDDP_STOP_AFTER asks\n");
  }
  job.end("the job was stopped");
  std::cout.flush();
  std::fflush(nullptr);
  // Not exit(): loader workers are still running, and static objects must outlive them.
  std::_Exit(0);
}

}  // namespace detddp::detail
