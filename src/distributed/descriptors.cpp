#include "distributed/descriptors.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <mutex>
#include <vector>

#include "support/error.h"

namespace detddp::detail {
namespace {

std::vector<int> open_descriptors() {
  std::vector<int> descriptors;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    descriptors.push_back(std::stoi(entry.path().filename()));
  }
  return descriptors;
}

// Zero if it is no socket.
ino_t socket_inode(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// Close-on-exec does not reach a child that only forks, as Python's workers do.
class ClosedOnFork {
 public:
  static ClosedOnFork& instance() {
    static auto* const sockets = new ClosedOnFork;
    return *sockets;
  }

  void add(int descriptor, ino_t inode) {
    const std::scoped_lock lock(mutex_);
    inodes_[descriptor] = inode;
  }

 private:
  ClosedOnFork() {
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] { instance().close_in_child(); });
  }

  // The numbers stay taken, since the child's copy of Gloo still believes that it owns them.
  void close_in_child() {
    const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (const auto& [descriptor, inode] : inodes_) {
      if (socket_inode(descriptor) == inode) {
        dup3(null, descriptor, O_CLOEXEC);
      }
    }
    close(null);
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::map<int, ino_t> inodes_;
};

}  // namespace

void check_descriptors(std::int64_t connections) {
  // Listeners, event loops, and files that are open for a moment.
  constexpr std::int64_t kSpare = 16;
  const std::int64_t needed = std::ssize(open_descriptors()) + connections + kSpare;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(needed)) {
    fail("Job: connecting to the other processes needs ", needed,
         " file descriptors, but the limit is ", limit.rlim_cur, "; raise it with `ulimit -n`");
  }
}

void fill_standard_streams() {
  int lowest = 0;
  do {
    lowest = open("/dev/null", O_RDWR);
  } while (lowest >= 0 && lowest <= STDERR_FILENO);
  if (lowest >= 0) {
    close(lowest);
  }
}

// A handler and not SIG_IGN, which the programs that this one starts would inherit.
void survive_sigpipe() {
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) {
    action.sa_handler = [](int /*signal*/) {};
    action.sa_flags = SA_RESTART;
    sigaction(SIGPIPE, &action, nullptr);
  }
}

PrivateSockets::PrivateSockets() {
  for (const int descriptor : open_descriptors()) {
    earlier_[descriptor] = socket_inode(descriptor);
  }
}

PrivateSockets::~PrivateSockets() {
  for (const int descriptor : open_descriptors()) {
    if (const ino_t inode = socket_inode(descriptor); inode != 0 && inode != earlier_[descriptor]) {
      fcntl(descriptor, F_SETFD, FD_CLOEXEC);
      ClosedOnFork::instance().add(descriptor, inode);
    }
  }
}

}  // namespace detddp::detail
