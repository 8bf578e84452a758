#include "transport/nccl_transport.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "device/streams.h"
#include "support/error.h"

namespace detddp::detail {

NcclTransport::NcclTransport(Nccl& nccl, Communicator& processes,
                             std::span<const c10::Device> devices, std::int64_t first_rank,
                             std::int64_t ranks, std::chrono::milliseconds timeout)
    : nccl_(&nccl), timeout_(timeout), comms_(devices.size()) {
  attempt([&] {
    const std::string id =
        processes.all_gather({"NCCL's start"}, processes.process() == 0 ? nccl.unique_id() : "")
            .front();
    in_one_group([&] {
      for (std::int64_t index = 0; index < std::ssize(devices); ++index) {
        const c10::DeviceGuard guard(devices[index]);
        streams_.push_back(side_stream(devices[index]));
        nccl.init_rank(comms_[index], ranks, id, first_rank + index);
      }
    });
  });
}

void NcclTransport::exchange(std::span<const Transfers> by_device) {
  const auto queue = [&] {
    for (std::size_t index = 0; index < by_device.size(); ++index) {
      for (const Send& send : by_device[index].sends) {
        if (!send.bytes.empty()) {
          nccl_->send(comms_[index], send.bytes, send.peer, streams_[index]);
        }
      }
      for (const Receive& receive : by_device[index].receives) {
        if (!receive.bytes.empty()) {
          nccl_->receive(comms_[index], receive.bytes, receive.peer, streams_[index]);
        }
      }
    }
  };
  attempt([&] { in_one_group(queue); });
}

// By polling, since a stream whose peer has gone never finishes.
void NcclTransport::wait() {
  attempt([&] { poll([&] { return std::ranges::all_of(streams_, &c10::Stream::query); }); });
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
  const auto is_ready = [&](Nccl::Comm comm) { return nccl_->is_ready(comm); };
  // Every communicator is asked, so that a busy one cannot hide another's error.
  while (std::ranges::count_if(comms_, is_ready) != std::ssize(comms_) || !is_done()) {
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
      abort(describe(std::current_exception()));
    }
  }
  fail("NCCL: ", failure_, "; NCCL_DEBUG=WARN shows more, and a new Job can resume a checkpoint");
}

void NcclTransport::abort(const std::string& reason) noexcept {
  if (failure_.empty()) {
    failure_ = reason;
  }
  for (Nccl::Comm& comm : comms_) {
    if (comm != nullptr) {
      nccl_->abort(std::exchange(comm, nullptr));
    }
  }
}

}  // namespace detddp::detail
