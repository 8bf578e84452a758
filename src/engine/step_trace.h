#pragma once

#include <detddp/detail/nested.h>
#include <detddp/metrics.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "engine/parameter_set.h"
#include "engine/step_report.h"
#include "support/lazy.h"
#include "trace/trace.h"

namespace detddp::detail {

/// Builds one step's line of the job's trace.
class StepTrace {
 public:
  /// Does nothing, for a job without a trace.
  StepTrace() = default;
  StepTrace(Trace& trace, CallRecord record);

  /// Where this rank should log its operators, if anywhere.
  std::optional<std::filesystem::path> operator_file(std::int64_t rank) const;

  void add_start(std::uint64_t main_draws, const ParameterSet& originals);
  void add_report(std::span<const TraceEntry> entries, const Lazy<Metrics>& totals);
  void add_gradients(const std::string& module, const ParameterSet& originals,
                     const Tensors& gradients);
  void add_buffers(const std::string& module, const ParameterSet& originals);
  /// `steps` is the called module's count of training steps by now.
  void write(std::uint64_t steps);

 private:
  bool writes() const { return trace_ != nullptr && trace_->writes(); }
  void add(const char* stage, const std::string& module, const std::string& name,
           const at::Tensor& tensor);

  Trace* trace_ = nullptr;
  CallRecord record_;
};

}  // namespace detddp::detail
