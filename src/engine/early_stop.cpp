#include "engine/early_stop.h"

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <utility>

#include "support/error.h"
#include "support/variables.h"

namespace detddp::detail {
namespace {

std::terminate_handler outer_handler = nullptr;
bool has_new_save = false;

// For a program without a catch for it, which C++ would abort.
void end_if_stop_is_uncaught() {
  try {
    if (const std::exception_ptr uncaught = std::current_exception()) {
      std::rethrow_exception(uncaught);
    }
  } catch (const StopRequested&) {
    std::cout.flush();
    std::fflush(nullptr);
    // Nothing has unwound, so loader workers still run, and static objects must outlive them.
    std::quick_exit(0);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the outer handler reports it.
  }
  outer_handler();
}

}  // namespace

void note_save() { has_new_save = variable("DETDDP_CHECKPOINT_FOLDER").has_value(); }

void stop_if_asked(const ReplicatedModule& module) {
  static std::int64_t steps_begun = 0;
  Runtime& runtime = module.runtime();
  const Trace* trace = runtime.diagnostics().trace();
  const std::optional<std::int64_t> limit = runtime.stop_after();
  if (!limit && !runtime.kill_after() && trace == nullptr) {
    return;
  }
  const std::int64_t taken = steps_begun++;
  if (taken == runtime.kill_after()) {
    if (trace != nullptr) {
      trace->mark_stopped();
    }
    std::raise(SIGKILL);
  }
  if (!limit || taken < *limit) {
    if (std::exchange(has_new_save, false) && trace != nullptr && taken > 0) {
      trace->mark_saved(taken);
    }
    return;
  }
  module.trace_end();
  if (trace != nullptr) {
    trace->mark_stopped();
  }
  runtime.dist().finish_transfers();
  runtime.process_group().agree({"DETDDP_STOP_AFTER"});
  if (runtime.process_group().process() == 0) {
    std::cerr << concat("detddp: stopping after ", *limit, " steps, as DETDDP_STOP_AFTER asks\n");
  }
  runtime.stop();
  if (outer_handler == nullptr) {
    outer_handler = std::set_terminate(end_if_stop_is_uncaught);
  }
  throw StopRequested();
}

}  // namespace detddp::detail
