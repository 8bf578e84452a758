#include "distributed/watchdog.h"

#include <c10/core/DeviceGuard.h>

#include <utility>

#include "support/error.h"

namespace detddp::detail {

Watchdog::Watchdog(NcclTransport& transport, c10::Device device) : transport_(&transport) {
  thread_ = std::thread([this, device] {
    // A new thread is on GPU 0, and would open a context there.
    const c10::DeviceGuard guard(device);
    std::unique_lock lock(mutex_);
    while (!stopping_.wait_for(lock, std::chrono::milliseconds(20), [&] { return stopped_; })) {
      inspect();
    }
  });
}

void Watchdog::stop() noexcept {
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    pending_.clear();
  }
  stopping_.notify_all();
  if (thread_.joinable()) {
    thread_.join();
  }
}

std::shared_ptr<Watchdog::Work> Watchdog::watch(c10::Stream stream, std::function<void()> check) {
  auto work = std::make_shared<Work>(Work{c10::Event(stream.device_type()), std::move(check)});
  work->end.record(stream);
  const std::scoped_lock lock(mutex_);
  if (pending_.empty()) {
    since_ = NcclTransport::Clock::now();
  }
  pending_.push_back(work);
  return work;
}

void Watchdog::inspect() {
  try {
    while (!fault_ && !stopped_ && !pending_.empty()) {
      Work& work = *pending_.front();
      // In this order, since an error ends the stream's work too.
      const bool is_done = work.end.query();
      transport_->is_ready();
      if (!is_done) {
        transport_->check_progress(since_);
        return;
      }
      if (const auto check = std::exchange(work.check, nullptr)) {
        check();
      }
      work.succeeded = true;
      pending_.pop_front();
      since_ = NcclTransport::Clock::now();
    }
  } catch (...) {
    fault_ = std::current_exception();
    transport_->close(describe(fault_));
  }
}

void Watchdog::wait(const Work& work) {
  std::unique_lock lock(mutex_);
  if (!work.succeeded && !fault_ && !stopped_) {
    lock.unlock();
    work.end.synchronize();
    lock.lock();
    inspect();
  }
  if (work.succeeded) {
    return;
  }
  if (fault_) {
    std::rethrow_exception(fault_);
  }
  fail("the job's connections were closed before this step had ended on the GPUs");
}

void Watchdog::wait_for_all() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Work> last = pending_.empty() ? nullptr : pending_.back();
  lock.unlock();
  last ? wait(*last) : rethrow_fault();
}

void Watchdog::rethrow_fault() {
  const std::scoped_lock lock(mutex_);
  if (fault_) {
    std::rethrow_exception(fault_);
  }
}

}  // namespace detddp::detail
