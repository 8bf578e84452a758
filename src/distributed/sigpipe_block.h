#pragma once

#include <csignal>

namespace detddp::detail {

/// While it lives, a write to a closed socket is an error and not the end of the process, on this
/// thread and on those that it starts. Gloo and c10d count on Python, which ignores SIGPIPE.
class SigpipeBlock {
 public:
  SigpipeBlock() {
    sigemptyset(&sigpipe_);
    sigaddset(&sigpipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe_, &outer_);
  }

  ~SigpipeBlock() {
    if (sigismember(&outer_, SIGPIPE) == 0) {
      constexpr timespec kNow{};
      sigtimedwait(&sigpipe_, nullptr, &kNow);
      pthread_sigmask(SIG_UNBLOCK, &sigpipe_, nullptr);
    }
  }

  SigpipeBlock(const SigpipeBlock&) = delete;
  SigpipeBlock& operator=(const SigpipeBlock&) = delete;

 private:
  sigset_t sigpipe_{};
  sigset_t outer_{};
};

}  // namespace detddp::detail
