#include "engine/early_stop.h"

#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "support/error.h"

namespace detddp::detail {

void stop_if_asked(const ReplicatedModule& module) {
  static std::int64_t steps_begun = 0;
  Runtime& runtime = module.runtime();
  const std::optional<std::int64_t> limit = runtime.stop_after();
  if (!limit || steps_begun++ < *limit) {
    return;
  }
  module.trace_end();
  runtime.process_group().agree({"DETDDP_STOP_AFTER"});
  if (runtime.process_group().process() == 0) {
    std::cerr << concat("detddp: stopping after ", *limit, " steps, as DETDDP_STOP_AFTER asks\n");
  }
  runtime.end("the job was stopped");
  std::cout.flush();
  std::fflush(nullptr);
  // Not exit(): loader workers are still running, and static objects must outlive them.
  std::_Exit(0);
}

}  // namespace detddp::detail
