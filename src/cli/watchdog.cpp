#include "cli/watchdog.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <csignal>
#include <set>

#include "support/error.h"

namespace detddp::cli {
namespace {

// Returns when the launcher has closed its end, or died.
void keep_watch(int socket, const std::filesystem::path& folder) {
  std::set<pid_t> sessions;
  for (pid_t message = 0; recv(socket, &message, sizeof(message), 0) > 0;) {
    if (message > 0) {
      sessions.insert(message);
    } else {
      sessions.erase(-message);
    }
  }
  for (const pid_t session : sessions) {
    kill_session(session);
  }
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
}

}  // namespace

void kill_session(pid_t session) {
  kill(-session, SIGKILL);
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const std::string name = entry.path().filename();
    pid_t id = 0;
    std::from_chars(name.data(), name.data() + name.size(), id);
    // By group, which also reaches a child that is being forked.
    if (const pid_t group = id > 0 && getsid(id) == session ? getpgid(id) : -1; group > 1) {
      kill(-group, SIGKILL);
    }
  }
}

Watchdog::Watchdog(const std::filesystem::path& folder) {
  std::array<int, 2> ends{};
  id_ = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0 ? fork() : -1;
  if (id_ < 0) {
    detail::fail("cannot start a process: ", std::generic_category().message(errno),
                 "; raise the limits that `ulimit -a` shows");
  }
  if (id_ == 0) {
    setsid();  // Out of reach of a signal to the launcher's group.
    close(ends[0]);
    keep_watch(ends[1], folder);
    _exit(0);
  }
  close(ends[1]);
  socket_ = ends[0];
}

Watchdog::~Watchdog() {
  close(socket_);
  waitpid(id_, nullptr, 0);
}

void Watchdog::send(pid_t message) const {
  ::send(socket_, &message, sizeof(message), MSG_NOSIGNAL);
}

}  // namespace detddp::cli
