#include "support/thread_pool.h"

#include <system_error>
#include <utility>

#include "support/error.h"

namespace detddp::detail {
namespace {

std::exception_ptr attempt(const ThreadPool::Task& task, std::int64_t index) {
  try {
    task(index);
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  for (Worker& worker : workers_) {
    worker.wake.notify_one();
    worker.thread.join();
  }
}

void ThreadPool::add_worker() {
  Worker& worker = workers_.emplace_back();
  const std::int64_t index = std::ssize(workers_);
  try {
    worker.thread = std::thread([this, &worker, index] { serve(worker, index); });
  } catch (const std::system_error& error) {
    workers_.pop_back();
    fail("cannot start thread ", index + 1, " (", error.what(),
         "); ask for fewer threads, or raise the limit with ulimit -u");
  }
}

void ThreadPool::run(std::int64_t count, Task task) {
  if (count == 1) {
    task(0);
    return;
  }
  const std::int64_t helpers = count - 1;
  while (std::ssize(workers_) < helpers) {
    add_worker();
  }
  std::unique_lock lock(mutex_);
  running_ = helpers;
  for (std::int64_t i = 0; i < helpers; ++i) {
    workers_[i].task = &task;
  }
  lock.unlock();
  for (std::int64_t i = 0; i < helpers; ++i) {
    workers_[i].wake.notify_one();
  }

  std::exception_ptr first = attempt(task, 0);
  lock.lock();
  all_done_.wait(lock, [&] { return running_ == 0; });
  for (std::int64_t i = 0; i < helpers; ++i) {
    const std::exception_ptr error = std::exchange(workers_[i].error, nullptr);
    first = first ? first : error;
  }
  if (first) {
    std::rethrow_exception(first);
  }
}

void ThreadPool::serve(Worker& worker, std::int64_t index) {
  std::unique_lock lock(mutex_);
  while (true) {
    worker.wake.wait(lock, [&] { return worker.task != nullptr || stopping_; });
    if (stopping_) {
      return;
    }
    const Task* task = std::exchange(worker.task, nullptr);
    lock.unlock();
    std::exception_ptr error = attempt(*task, index);
    lock.lock();
    worker.error = std::move(error);
    if (--running_ == 0) {
      all_done_.notify_one();
    }
  }
}

}  // namespace detddp::detail
