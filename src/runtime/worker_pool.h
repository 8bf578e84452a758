#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "support/thread_pool.h"

namespace detddp::detail {

/// The threads that run a job's replicas. They are not oneTBB's, since they block in collectives
/// and hold thread-local state.
class WorkerPool {
 public:
  WorkerPool(std::int64_t concurrency, std::int64_t intra_op_threads,
             std::vector<c10::Device> devices);

  /// How many replicas compute at once.
  std::int64_t concurrency() const { return concurrency_; }
  /// `ThreadPool::run`, with each thread in the caller's modes and on its streams.
  void run(std::int64_t count, ThreadPool::Task task);
  /// Thread-safe.
  bool is_running() const { return running_; }

 private:
  std::int64_t concurrency_;
  std::int64_t intra_op_threads_;
  std::vector<c10::Device> devices_;
  std::atomic<bool> running_ = false;
  ThreadPool threads_;
};

}  // namespace detddp::detail
