#pragma once

#include <mutex>
#include <string>
#include <unordered_map>

#include "engine/replica_context.h"
#include "trace/write_journal.h"

namespace detddp::detail {

void report_written_parameter(Diagnostics& diagnostics, const std::string& name,
                              std::string_view by);

/// Reports writes to tensors that belong to no replica, on which threads race and processes drift.
/// Listening is slow, so a step does it only for the first call of each kind.
class SharedWrites {
 public:
  /// For one replica of each worker. Thread-safe.
  void check(const WriteJournal& journal, const ReplicaContext& context);

 private:
  std::mutex mutex_;
  /// By the first byte that a worker wrote. Holding the storage tells a block that was used again.
  std::unordered_map<const void*, WriteJournal::WeakStorage> written_;
};

}  // namespace detddp::detail
