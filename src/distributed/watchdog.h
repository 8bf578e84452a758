#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "distributed/nccl_transport.h"

namespace detddp::detail {

/// A thread that follows NCCL's work, so that the job's own need not wait for it. On a fault it
/// aborts the communicator, which frees whoever is blocked on the GPU, and keeps the exception.
class Watchdog {
 public:
  struct Work {
    c10::Event end;
    std::function<void()> check;
    bool succeeded = false;
  };

  Watchdog(NcclTransport& transport, c10::Device device);
  ~Watchdog() { stop(); }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Follows what `stream` has now. Once that is done it calls `check`, which may throw a fault.
  std::shared_ptr<Work> watch(c10::Stream stream, std::function<void()> check = {});

  // These throw the fault, if there is one that concerns them.
  void wait(const Work& work);
  void wait_for_all();
  void rethrow_fault();

  /// From here on it does not use the transport, and unfinished work has failed.
  void stop() noexcept;

 private:
  void inspect();

  NcclTransport* transport_;
  std::mutex mutex_;
  std::condition_variable stopping_;
  bool stopped_ = false;
  std::deque<std::shared_ptr<Work>> pending_;
  /// When the first of those became the first.
  NcclTransport::Clock::time_point since_;
  std::exception_ptr fault_;
  std::thread thread_;
};

}  // namespace detddp::detail
