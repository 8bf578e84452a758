#pragma once

#include <c10/util/FunctionRef.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

namespace detddp::detail {

/// Long-lived threads for tasks that wait for each other, which a work-stealing pool cannot run.
class ThreadPool {
 public:
  using Task = c10::function_ref<void(std::int64_t index)>;

  ThreadPool() = default;
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  /// Runs `task(0)` to `task(count - 1)` at once and waits for all. Index 0 runs on the caller,
  /// and each other index always on the same thread. Rethrows the lowest index's exception.
  void run(std::int64_t count, Task task);

 private:
  struct Worker {
    std::condition_variable wake;
    const Task* task = nullptr;
    std::exception_ptr error;
    std::thread thread;
  };

  void add_worker();
  void serve(Worker& worker, std::int64_t index);

  std::mutex mutex_;
  std::condition_variable all_done_;
  std::deque<Worker> workers_;
  std::int64_t running_ = 0;
  bool stopping_ = false;
};

}  // namespace detddp::detail
