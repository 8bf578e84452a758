#include "engine/step_report.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/error.h"

namespace detddp::detail {
namespace {

constexpr std::int64_t kNoFailure = -1;
constexpr std::array kSums = {&StepReport::loss,
                              &StepReport::metrics,
                              &StepReport::outputs,
                              &StepReport::sparse_gradients,
                              &StepReport::dense_gradients,
                              &StepReport::state_sums,
                              &StepReport::state_maxima,
                              &StepReport::state_hashes};

void write_report(StepReport& report, WireWriter& writer) {
  if (report.failure) {
    writer.integer(report.failure->rank).text(report.failure->message);
    return;
  }
  writer.integer(kNoFailure);
  for (const auto sums : kSums) {
    (report.*sums).write(writer);
  }
  writer.integer(std::ssize(report.trace));
  for (const TraceEntry& entry : report.trace) {
    writer.text(entry.stage).integer(entry.rank).text(entry.value);
  }
  writer.integer(std::ssize(report.other_modules));
  for (const std::string& name : report.other_modules) {
    writer.text(name);
  }
}

void read_report(WireReader& reader, StepReport& report) {
  if (const std::int64_t rank = reader.integer(); rank != kNoFailure) {
    report.failure = {rank, std::string(reader.text()), nullptr};
    return;
  }
  for (const auto sums : kSums) {
    (report.*sums).read(reader);
  }
  for (std::int64_t count = reader.integer(); count > 0; --count) {
    report.trace.push_back(
        {std::string(reader.text()), reader.integer(), std::string(reader.text())});
  }
  for (std::int64_t count = reader.integer(); count > 0; --count) {
    report.other_modules.emplace(reader.text());
  }
}

}  // namespace

std::string ReplicaFailure::describe(const char* what) const {
  return concat(what, ": replica ", rank, " failed: ", message);
}

// A worker stops at its first failure, so this is the same rank on every layout.
std::optional<ReplicaFailure> first_failure(const std::vector<StepReport>& reports) {
  const auto failed = std::ranges::find_if(
      reports, [](const StepReport& report) { return report.failure.has_value(); });
  return failed != reports.end() ? failed->failure : std::nullopt;
}

StepReport::StepReport(std::int64_t first_rank, std::int64_t replicas)
    : loss("the loss's", first_rank, replicas),
      metrics("the metric", first_rank, replicas),
      outputs("the output", first_rank, replicas, join_named),
      sparse_gradients("the sparse gradient", first_rank, replicas),
      dense_gradients("the gradient", first_rank, replicas),
      state_sums("the buffer", first_rank, replicas),
      state_maxima("the buffer", first_rank, replicas, maximum_named),
      state_hashes("the hash of", first_rank, replicas) {}

StepReport merge_reports(std::vector<StepReport> reports, std::int64_t replicas) {
  StepReport total(0, replicas);
  for (StepReport& report : reports) {
    for (const auto sums : kSums) {
      (total.*sums).merge(std::move(report.*sums));
    }
    std::ranges::move(report.trace, std::back_inserter(total.trace));
    total.other_modules.merge(report.other_modules);
  }
  return total;
}

StepReport all_reduce_reports(std::vector<StepReport> reports, ProcessGroup& group,
                              std::int64_t replicas) {
  const std::optional<ReplicaFailure> own_failure = first_failure(reports);
  // The workers' reports travel unmerged, so that a merge which throws does so in every process.
  if (!group.alone()) {
    WireWriter writer;
    for (StepReport& report : std::exchange(reports, {})) {
      write_report(report, writer);
    }
    for (const std::string& message : group.all_gather({"the end of a step"}, writer.bytes())) {
      for (WireReader reader(message); !reader.done();) {
        read_report(reader, reports.emplace_back(0, replicas));
      }
    }
  }

  if (const std::optional<ReplicaFailure> failure = first_failure(reports)) {
    StepReport failed(0, replicas);
    failed.failure = own_failure && own_failure->rank == failure->rank ? own_failure : failure;
    return failed;
  }
  return merge_reports(std::move(reports), replicas);
}

}  // namespace detddp::detail
