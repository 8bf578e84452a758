#include "engine/eval_mode.h"

#include <detddp/random_scope.h>

#include <iostream>

#include "trace/operator_log.h"

namespace detddp::detail {

EvalMode::EvalMode(ModuleAdapter& module) : module_(&module), modes_(module.modes()) {
  switch_with([&] { module.eval(); });
}

EvalMode::~EvalMode() {
  try {
    switch_with([&] { module_->set_modes(modes_); });
    journal_.undo();
  } catch (const std::exception& error) {
    std::cerr << "detddp: " << error.what() << '\n';
  }
}

void EvalMode::switch_with(c10::function_ref<void()> change) {
  const RandomScope own_stream(StreamKey{});
  const OperatorLog mute;
  const OperatorListener::Scope scope(&journal_);
  change();
}

}  // namespace detddp::detail
