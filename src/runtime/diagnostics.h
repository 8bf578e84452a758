#pragma once

#include <detddp/job.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "trace/trace.h"

namespace detddp::detail {

/// What a job tells its user besides errors: notices of hazards to the bits, and the trace.
class Diagnostics {
 public:
  /// `trace` may be null.
  Diagnostics(const JobOptions& options, std::vector<c10::Device> devices,
              std::unique_ptr<Trace> trace);

  /// Null unless the job is traced.
  Trace* trace() const { return trace_.get(); }
  /// Tells the user and the trace, once for each topic. Thread-safe.
  void notify(const std::string& topic, const std::string& message);

  /// Reports what has happened behind the job's back and may change its bits.
  void report_hazards();
  /// Whether LibTorch's global generator had been drawn from when the job started.
  bool drew_before_job() const { return drew_before_job_; }

  /// Says whether a sampler has given a stock loader part of a batch that no step has used yet.
  void set_slice_unused(bool unused) { slice_unused_ = unused; }
  /// Reports that, since the stock loader's `drop_last` takes every such slice for a tail.
  void report_unused_slice();

  /// The main stream's draws at the last wrapping, sampled batch or drop-in call. Any that follow
  /// are the loop's.
  std::uint64_t exchange_draws_seen(std::uint64_t draws) {
    return std::exchange(draws_seen_, draws);
  }

 private:
  std::function<void(const std::string&)> on_notice_;
  std::vector<c10::Device> devices_;
  std::unique_ptr<Trace> trace_;
  // Recursive, since a handler may do something that is itself reported.
  std::recursive_mutex mutex_;
  std::set<std::string> reported_;
  std::uint64_t global_seed_;
  std::int64_t failed_allocations_;
  bool drew_before_job_;
  bool slice_unused_ = false;
  std::uint64_t draws_seen_ = 0;
};

}  // namespace detddp::detail
