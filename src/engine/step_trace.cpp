#include "engine/step_trace.h"

#include <detddp/digest.h>

#include <utility>

#include "support/error.h"

namespace detddp::detail {

StepTrace::StepTrace(Trace& trace, CallRecord record) : trace_(&trace), record_(std::move(record)) {
  trace.between_calls.reset();
}

std::optional<std::filesystem::path> StepTrace::operator_file(std::int64_t rank) const {
  if (trace_ == nullptr || !trace_->logs_operators()) {
    return std::nullopt;
  }
  return trace_->operator_file(record_.place_of_replicas(), concat("rank ", rank));
}

void StepTrace::add(const char* stage, const std::string& module, const std::string& name,
                    const at::Tensor& tensor) {
  if (writes() && tensor.defined()) {
    record_.stages[stage][module == record_.model ? name : concat("model ", module, ": ", name)] =
        digest(tensor);
  }
}

void StepTrace::add_start(std::uint64_t main_draws, const ParameterSet& originals) {
  record_.stages["main stream"]["draws"] = concat(main_draws);
  for (const auto& [name, tensor] : originals.parameters()) {
    add("weights", record_.model, name, tensor);
  }
}

void StepTrace::add_report(std::span<const TraceEntry> entries, const Lazy<Metrics>& totals) {
  if (!writes()) {
    return;
  }
  const Metrics& metrics = totals.get();
  for (const TraceEntry& entry : entries) {
    record_.stages[entry.stage][concat(entry.rank)] = entry.value;
  }
  for (const auto& [name, total] : metrics.sums) {
    add("metrics", record_.model, name, total);
  }
  for (std::size_t index = 0; index < metrics.outputs.size(); ++index) {
    add("metrics", record_.model, concat("output ", index), metrics.outputs[index]);
  }
}

void StepTrace::add_gradients(const std::string& module, const ParameterSet& originals,
                              const Tensors& gradients) {
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    add("gradients", module, originals.parameters()[index].name, gradients[index]);
  }
}

void StepTrace::add_buffers(const std::string& module, const ParameterSet& originals) {
  for (const auto& [name, tensor] : originals.buffers()) {
    add("buffers", module, name, tensor);
  }
}

void StepTrace::write(std::uint64_t steps) {
  if (!writes()) {
    return;
  }
  trace_->add_call(record_);

  // Until the next step, only operators that work in place are logged. The others depend on the
  // layout, such as those that cut a batch into this process's shards.
  const CallRecord next{.model = record_.model, .step = static_cast<std::int64_t>(steps)};
  if (const auto file = trace_->operator_file(next.place_of_weights(), "the job's thread")) {
    trace_->between_calls.emplace(file, /*only_in_place=*/true);
  }
}

}  // namespace detddp::detail
