#pragma once

#include <vector>

#include "engine/module_adapter.h"
#include "trace/write_journal.h"

namespace detddp::detail {

/// While it lives, a wrapped module is in eval mode. An override of `train()` may write to weights,
/// as LoRA's merge does, and undoing that by arithmetic would round. So the bytes are put back.
class EvalMode {
 public:
  explicit EvalMode(ModuleAdapter& module);
  ~EvalMode();
  EvalMode(const EvalMode&) = delete;
  EvalMode& operator=(const EvalMode&) = delete;

 private:
  void switch_with(c10::function_ref<void()> change);

  ModuleAdapter* module_;
  std::vector<bool> modes_;
  WriteJournal journal_;
};

}  // namespace detddp::detail
