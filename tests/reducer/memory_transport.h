#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "distributed/transport.h"

namespace detddp::test {

/// The messages in flight between threads that stand in for processes.
struct Mailboxes {
  std::mutex mutex;
  std::condition_variable posted;
  std::map<std::pair<std::int64_t, std::int64_t>, std::deque<std::vector<std::byte>>> queues;
};

/// Throws on a transfer that has no partner or the wrong length, where Gloo would hang or abort.
class MemoryTransport final : public detail::Transport {
 public:
  MemoryTransport(Mailboxes& mailboxes, std::int64_t process, std::int64_t processes)
      : Transport(process, processes), mailboxes_(&mailboxes) {}

  void run(const detail::Transfers& transfers) override {
    std::unique_lock lock(mailboxes_->mutex);
    for (const detail::Send& send : transfers.sends) {
      mailboxes_->queues[{process(), send.peer}].emplace_back(send.bytes.begin(), send.bytes.end());
    }
    mailboxes_->posted.notify_all();
    for (const detail::Receive& receive : transfers.receives) {
      auto& queue = mailboxes_->queues[{receive.peer, process()}];
      if (!mailboxes_->posted.wait_for(lock, std::chrono::seconds(30),
                                       [&] { return !queue.empty(); }) ||
          queue.front().size() != receive.bytes.size()) {
        throw std::logic_error("a receive has no send of its length");
      }
      std::ranges::copy(queue.front(), receive.bytes.begin());
      queue.pop_front();
    }
  }

  void close(const std::string& /*reason*/) noexcept override {}

 private:
  Mailboxes* mailboxes_;
};

}  // namespace detddp::test
