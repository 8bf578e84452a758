#include "engine/early_stop.h"

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>

#include "support/error.h"

namespace detddp::detail {
namespace {

std::terminate_handler outer_handler = nullptr;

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

void stop_if_asked(const ReplicatedModule& module) {
  static std::int64_t steps_begun = 0;
  Runtime& runtime = module.runtime();
  const std::optional<std::int64_t> limit = runtime.stop_after();
  if (!limit || steps_begun++ < *limit) {
    return;
  }
  module.trace_end();
  if (const Trace* trace = runtime.diagnostics().trace()) {
    trace->mark_stopped();
  }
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
