#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "engine/model_sums.h"
#include "engine/replicated_module.h"
#include "trace/trace.h"

namespace detddp::detail {

/// The key in a pass's tally of one replica's value at one stage of a trace.
std::string trace_key(const char* stage, std::int64_t rank);

/// Puts one call of a model into the job's trace. Without a trace it does nothing.
class StepTrace {
 public:
  /// `resumes` is the position of the forward pass, if this call is its backward pass.
  StepTrace(const ReplicatedModule& model, const char* call, const BatchShape& shape,
            const std::optional<StreamPosition>& resumes = {});

  /// Where this rank should log its operators, if anywhere.
  std::optional<std::filesystem::path> operator_file(std::int64_t rank) const;

  void add_gradients(const ReplicatedModule& model, const Tensors& gradients);
  void add_buffers(const ReplicatedModule& model);
  /// Adds what the replicas traced and recorded, and writes the line.
  void write(const Totals& totals);

 private:
  void add(const char* stage, const ReplicatedModule& model, const std::string& name,
           const at::Tensor& tensor);

  const ReplicatedModule* model_;
  Trace* trace_;
  CallRecord record_;
};

/// Called before each training call. Ends the process once it has made as many as
/// DETDDP_STOP_AFTER says, over all its models and jobs.
void stop_if_asked(const ReplicatedModule& model);

}  // namespace detddp::detail
