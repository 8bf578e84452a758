#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/replica_context.h"
#include "trace/operator_record.h"
#include "trace/write_journal.h"

namespace detddp::detail {

/// A run of this process's first replica by itself, outside a step, that commits nothing.
struct Trial {
  using Callback = c10::function_ref<void(ReplicaContext&)>;

  /// With `on_original`, that module's copy is replaced by the wrapped module itself. What
  /// operators write to existing tensors is undone.
  Trial(ReplicatedModule& module, const StepOptions& options, Callback callback,
        const ReplicatedModule* on_original = nullptr);

  /// Nothing if both have one result. Otherwise where they diverge, as in "operator 3, aten::mm".
  std::optional<std::string> difference_from(const Trial& other) const;

  /// The callback's, if it threw.
  std::optional<std::string> error;
  ReplicaResults results;
  /// The called one, and those that the callback used.
  std::vector<std::shared_ptr<ReplicatedModule>> modules;
  OperatorRecord operators;
  WriteJournal journal;
  /// Its `undo` makes those writes again.
  WriteJournal afterwards;
};

}  // namespace detddp::detail
