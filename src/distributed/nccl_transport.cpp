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
      stream_(stream),
      timeout_(timeout) {
  attempt([&] {
    const std::string id =
        hosts.all_gather({"NCCL's start"}, hosts.process() == 0 ? nccl.unique_id() : "").front();
    const c10::DeviceGuard guard(stream.device());
    in_one_group([&] { nccl.init_rank(comm_, hosts.processes(), id, hosts.process()); });
  });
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
}

// By polling, since a stream whose peer has gone never finishes.
void NcclTransport::synchronize() {
  attempt([&] { poll([&] { return stream_.query(); }); });
}

// Until a group is ready its work is not on the streams, and a kernel could overtake it.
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
  poll([] { return true; });
}

void NcclTransport::poll(c10::function_ref<bool()> is_done) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    // In this order, since an error ends the stream's work too.
    const bool done = is_done();
    if (nccl_->is_ready(comm_) && done) {
      return;
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > timeout_) {
      fail("another GPU did not answer in time; if it is only slow, raise DETDDP_TIMEOUT");
    }
    if (waited < 2ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(50us);
    }
  }
}

void NcclTransport::attempt(c10::function_ref<void()> work) {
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
  if (failure_.empty()) {
    failure_ = reason;
  }
  if (comm_ != nullptr) {
    nccl_->abort(std::exchange(comm_, nullptr));
  }
}

}  // namespace detddp::detail
