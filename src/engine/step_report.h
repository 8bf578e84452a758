#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "distributed/process_group.h"
#include "engine/named_sums.h"

namespace detddp::detail {

struct ReplicaFailure {
  std::int64_t rank;
  std::string message;
  /// Null in the other processes.
  std::exception_ptr cause;

  /// `what` names the call.
  std::string describe(const char* what) const;
};

/// One replica's value at one stage of the trace.
struct TraceEntry {
  std::string stage;
  std::int64_t rank;
  std::string value;
};

/// All that a step's replicas produce outside the buckets. Each worker fills one.
struct StepReport {
  /// The names in `loss`. Both are float64, in which whole counts add up exactly. The count stays
  /// on the host, so that no value from a GPU decides what a step does.
  static constexpr const char* kTotal = "total";
  static constexpr const char* kCount = "count";

  StepReport(std::int64_t first_rank, std::int64_t replicas);

  NamedSums loss;
  NamedSums metrics;
  /// By number. The tree keeps the ranks in order, so joining them gives the batch.
  NamedSums outputs;
  NamedSums sparse_gradients;
  /// Of parameters that were expected to have sparse ones.
  NamedSums dense_gradients;
  /// What `StateSync` needs of the tensors that replicas changed.
  NamedSums state_sums;
  NamedSums state_maxima;
  NamedSums state_hashes;
  /// The names and forms of those that are on GPUs. It stays in this process.
  std::set<std::string> changed_state;
  std::vector<TraceEntry> trace;
  /// The names of the modules that replicas used besides the called one.
  std::set<std::string> other_modules;
  std::optional<ReplicaFailure> failure;
};

/// That of the lowest rank.
std::optional<ReplicaFailure> first_failure(const std::vector<StepReport>& reports);

/// From reports in rank order, none of which has a failure.
StepReport merge_reports(std::vector<StepReport> reports, std::int64_t replicas);

/// The report of all the job's workers, from this process's in rank order. If a replica failed, it
/// holds only the failure of the lowest rank. Every process calls it.
StepReport all_reduce_reports(std::vector<StepReport> reports, ProcessGroup& group,
                              std::int64_t replicas);

}  // namespace detddp::detail
