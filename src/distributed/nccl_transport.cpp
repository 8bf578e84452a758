#include "distributed/nccl_transport.h"

#include <c10/core/DeviceGuard.h>

#include <thread>
#include <utility>

#include "support/error.h"

namespace detddp::detail {

NcclTransport::NcclTransport(Nccl& nccl, ProcessGroup& hosts, c10::Stream stream,
                             std::chrono::milliseconds timeout)
    : Transport(hosts.process(), hosts.processes()),
      nccl_(&nccl),
      hosts_(&hosts),
      stream_(stream),
      timeout_(timeout) {
  attempt([&] {
    const std::string id =
        hosts.all_gather({"NCCL's start"}, hosts.process() == 0 ? nccl.unique_id() : "").front();
    const c10::DeviceGuard guard(stream.device());
    in_one_group([&] { nccl.init_rank(comm_, hosts.processes(), id, hosts.process()); });
  });
  poll([] { return true; });
}

void NcclTransport::run(const Transfers& transfers) {
  const auto queue = [&] {
    for (const Send& send : transfers.sends) {
      nccl_->send(comm_, send.bytes, send.peer, stream_);
    }
    for (const Receive& receive : transfers.receives) {
      nccl_->receive(comm_, receive.bytes, receive.peer, stream_);
    }
  };
  attempt([&] { in_one_group(queue); });
  // Until a group is ready its work is not on the stream, and a kernel could overtake it.
  poll([] { return true; });
}

// By polling, since a stream whose peer has gone never finishes.
void NcclTransport::synchronize() {
  poll([&] { return stream_.query(); });
}

void NcclTransport::in_one_group(c10::function_ref<void()> calls) {
  nccl_->group_start();
  std::exception_ptr error;
  try {
    calls();
  } catch (...) {
    error = std::current_exception();
  }
  nccl_->group_end();
  if (error) {
    std::rethrow_exception(error);
  }
}

void NcclTransport::poll(c10::function_ref<bool()> is_done) {
  using namespace std::chrono_literals;
  const auto start = Clock::now();
  while (true) {
    // In this order, since an error ends the stream's work too.
    const bool done = is_done();
    if (is_ready() && done) {
      return;
    }
    check_progress(start);
    if (Clock::now() - start < 2ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(50us);
    }
  }
}

bool NcclTransport::is_ready() {
  bool ready = false;
  attempt([&] { ready = nccl_->is_ready(comm_); });
  return ready;
}

// NCCL does not notice that a peer on the same host has gone, but the hosts' connection does.
void NcclTransport::check_progress(Clock::time_point since) {
  using namespace std::chrono_literals;
  attempt([&] {
    const Clock::time_point now = Clock::now();
    if (now - since > timeout_) {
      fail("another GPU did not answer in time; every process must make the same calls, and if ",
           "it is only slow, raise DETDDP_TIMEOUT");
    }
    hosts_->check_skipped_calls();
    // A process that has ended in good order may be a moment ahead.
    if (lost_process_ && now - std::max(since, lost_process_->second) > 1s) {
      fail(lost_process_->first);
    }
    if (!lost_process_ && now - since > patience_) {
      patience_ *= 2;
      if (auto reason = hosts_->transport().find_lost_process()) {
        lost_process_.emplace(std::move(*reason), now);
      }
    }
  });
}

void NcclTransport::attempt(c10::function_ref<void()> work) {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) {
    try {
      work();
      return;
    } catch (...) {
      close(describe(std::current_exception()));
    }
  }
  fail("NCCL: ", failure_, "; NCCL_DEBUG=WARN shows more, and a new Job can resume a checkpoint");
}

void NcclTransport::close(const std::string& reason) noexcept {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) {
    failure_ = reason;
  }
  if (comm_ != nullptr) {
    nccl_->abort(std::exchange(comm_, nullptr));
  }
}

}  // namespace detddp::detail
