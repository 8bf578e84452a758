#include "engine/shared_writes.h"

#include "support/error.h"

namespace detddp::detail {

void report_written_parameter(Diagnostics& diagnostics, const std::string& name,
                              std::string_view by) {
  diagnostics.notify(
      "written parameter",
      concat("DetDDP: a replica wrote to the parameter \"", name, "\" with ", by,
             ", and all replicas share it, so the result depends on the layout; "
             "change weights between calls, or allow it with DetDDPOptions().combine"));
}

void SharedWrites::check(const WriteJournal& journal, const ReplicaContext& context) {
  const std::scoped_lock lock(mutex_);
  Diagnostics& diagnostics = context.module().runtime().diagnostics();
  for (const WriteJournal::Write& write : journal.writes()) {
    if (context.is_in_own_buffer(write.memory)) {
      continue;
    }
    const auto [entry, is_first] = written_.emplace(write.memory.data(), write.storage);
    if (const std::string name = context.parameter_at(write.memory); !name.empty()) {
      report_written_parameter(diagnostics, name, write.by);
    } else if (write.is_statistic || (!is_first && entry->second == write.storage)) {
      diagnostics.notify(
          "shared write",
          concat("DetDDP: replicas write with ", write.by,
                 " to a tensor that is not their own, so the result depends on the layout; put a "
                 "module that you only read in eval mode, wrap any other and reach it with "
                 "replica.local, and collect totals with replica.record"));
    }
  }
}

}  // namespace detddp::detail
