#pragma once

#include <sys/types.h>

#include <filesystem>

namespace detddp::cli {

/// Sends SIGKILL to every process of a session, whichever process group it has moved to.
void kill_session(pid_t session);

/// A process that cleans up if this one is killed: it kills the sessions that it watches, and
/// removes a folder. The kernel's parent-death signal would not reach a wrapper script's children.
class Watchdog {
 public:
  explicit Watchdog(const std::filesystem::path& folder);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// A forked child may call it too, before exec.
  void watch(pid_t session) const { send(session); }
  void forget(pid_t session) const { send(-session); }

 private:
  void send(pid_t message) const;

  int socket_;
  pid_t id_;
};

}  // namespace detddp::cli
