#pragma once

// How a step's processes learn that they made the same call, that it succeeded, and its totals.
//
// In lockstep the hosts exchange that over Gloo, before the step and after it. So a failure reaches
// all of them before anything is committed, but each waits for its GPU.
//
// On GPUs, a training step is steady once the last ones of its kind have had one form. Its reports
// then travel over NCCL, and the hosts go on without them. A process whose step fails, or has
// another form, waits for them after all. If that is so in every process, they end the step in
// lockstep. If not, the others have committed it, and the watchdog ends the job.

#include <exception>
#include <string>

#include "engine/reducer_set.h"
#include "engine/step_result.h"

namespace detddp::detail {

class StepAgreement {
 public:
  /// Decides whether the step is steady, before any replica runs.
  explicit StepAgreement(Step& step);

  /// Before the first bucket. Throws `Error` if another process is making another call.
  void begin() const;
  /// Once the workers are done. Throws if their collectives have failed.
  void check_collectives() const;
  /// Sends the last buckets and the reports. Returns the report of all workers, whose loss and
  /// metrics it has moved to `totals`. Throws `ReplicaError` if a replica has failed.
  StepReport end(ReducerSet& reducers, Totals& totals) const;
  /// For an error that leaves the step. If that is steady, its transfers may be half done, so this
  /// ends the job.
  void abandon(const std::exception_ptr& error) const;

  /// For a module that joins the step after that.
  void begin(ReplicatedModule& other) const;

 private:
  std::string digest_of_buckets(ReplicatedModule& module) const;
  CollectiveFingerprint fingerprint(ReplicatedModule& module, const std::string& buckets) const;
  std::optional<StepReport> end_steady(ReducerSet& reducers, Totals& totals) const;
  StepReport end_in_lockstep(ReducerSet& reducers, Totals& totals) const;
  void observe(const std::optional<StepForm>& own) const;

  Step* step_;
  Runtime* runtime_;
  CollectiveFingerprint call_;
  /// Null if no step of this kind can be steady.
  SteadyState* history_ = nullptr;
  /// Null unless this one is.
  const StepForm* form_ = nullptr;
};

}  // namespace detddp::detail
