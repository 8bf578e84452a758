#pragma once

#include <c10/util/FunctionRef.h>

#include "engine/replica_context.h"
#include "engine/shared_writes.h"
#include "engine/step_agreement.h"
#include "engine/step_result.h"

namespace detddp::detail {

/// Runs steps: one call of a module over all replicas of all processes.
class Executor {
 public:
  /// Runs one replica's forward pass, and its backward pass if there is one.
  using Callback = c10::function_ref<void(ReplicaContext&)>;

  explicit Executor(Runtime& runtime) : runtime_(&runtime) {}

  /// Every process calls it. If a callback throws in any, this throws `ReplicaError` in all, or in
  /// a steady step ends the job. It changes no wrapped module; `commit` does.
  StepResult run(ReplicatedModule& module, const StepOptions& options, Callback callback);

 private:
  void run_workers(Step& step, const StepAgreement& agreement, ReducerSet& reducers,
                   c10::function_ref<void(const Worker&)> run_one) const;
  void run_worker(Step& step, const Worker& worker, const StepTrace& trace, Callback callback,
                  SharedWrites* shared_writes) const;
  void reduce_other_module(Step& step, const StepAgreement& agreement,
                           ReplicatedModule& module) const;

  Runtime* runtime_;
};

}  // namespace detddp::detail
