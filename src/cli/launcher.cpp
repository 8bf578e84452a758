#include "cli/launcher.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>

#include "cli/scratch_folder.h"
#include "cli/watchdog.h"
#include "support/error.h"

namespace detddp::cli {
namespace {

using detail::concat;
using detail::fail;
using Clock = std::chrono::steady_clock;

constexpr std::array kForwarded = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
// After a failure the others usually fail by themselves, and say why.
constexpr std::chrono::seconds kTimeToExplain{2};
constexpr std::chrono::seconds kTimeToEnd{3};

class BlockedSignals {
 public:
  BlockedSignals() {
    sigemptyset(&blocked_);
    sigaddset(&blocked_, SIGCHLD);
    for (const int signal : kForwarded) {
      sigaddset(&blocked_, signal);
    }
    std::signal(SIGCHLD, SIG_DFL);  // If it came in ignored, exit statuses would be lost.
    pthread_sigmask(SIG_BLOCK, &blocked_, &outer_);
  }
  ~BlockedSignals() { unblock(); }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;

  void unblock() const { pthread_sigmask(SIG_SETMASK, &outer_, nullptr); }

  /// Negative if none came in a short while.
  int next() const {
    constexpr timespec kWhile{.tv_nsec = 100'000'000};
    return sigtimedwait(&blocked_, nullptr, &kWhile);
  }

 private:
  sigset_t blocked_{};
  sigset_t outer_{};
};

void redirect(int descriptor, const char* path, int flags) {
  dup2(open(path, flags | O_CLOEXEC, 0600), descriptor);
}

// Runs in the new process, and returns only if the command could not be started.
void become(Command command, std::int64_t process, const BlockedSignals& signals) {
  command.variables["RANK"] = command.variables["LOCAL_RANK"] = std::to_string(process);
  for (const auto& [name, value] : command.variables) {
    setenv(name.c_str(), value.c_str(), /*replace=*/1);
  }
  if (process > 0 || isatty(STDIN_FILENO) != 0) {
    redirect(STDIN_FILENO, "/dev/null", O_RDONLY);
  }
  if (command.log) {
    redirect(STDOUT_FILENO, command.log->c_str(), O_WRONLY | O_CREAT | O_APPEND);
    dup2(STDOUT_FILENO, STDERR_FILENO);
  }
  std::vector<char*> argv;
  argv.reserve(command.arguments.size() + 1);
  for (std::string& argument : command.arguments) {
    argv.push_back(argument.data());
  }
  argv.push_back(nullptr);
  if (command.sandbox == nullptr || command.sandbox->enter()) {
    signals.unblock();
    execvp(argv.front(), argv.data());
  }
}

class Children {
 public:
  explicit Children(const std::filesystem::path& scratch) : watchdog_(scratch) {}
  ~Children() {
    for (const auto& child : running_) {
      collect(child.first);
    }
  }
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;

  bool any() const { return !running_.empty(); }

  void start(const Command& command, std::int64_t process, const BlockedSignals& signals) {
    // The pipe closes when exec succeeds, and carries errno when it does not.
    std::array<int, 2> pipe{};
    const pid_t parent = getpid();
    const pid_t child = pipe2(pipe.data(), O_CLOEXEC) == 0 ? fork() : -1;
    int error = errno;
    if (child == 0) {
      // In a session of its own, so that a signal reaches a wrapper script's children, only once.
      setsid();
      watchdog_.watch(getpid());
      if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent) {
        become(command, process, signals);
      }
      error = errno;
      _exit(write(pipe[1], &error, sizeof(error)) > 0 ? 127 : 126);
    }
    if (child > 0) {
      running_[child] = process;
      close(pipe[1]);
      const bool started = read(pipe[0], &error, sizeof(error)) == 0;
      close(pipe[0]);
      if (started) {
        return;
      }
    }
    fail("cannot start ", command.arguments.front(), ": ", std::generic_category().message(error),
         "; give the path of a program after --");
  }

  void signal(int number) const {
    for (const auto& child : running_) {
      kill(-child.first, number);
    }
  }

  /// Collects the processes that have ended, and says how one of them failed, if one did.
  std::string reap() {
    std::string failure;
    std::erase_if(running_, [&](const auto& child) {
      siginfo_t end{};
      if (waitid(P_PID, child.first, &end, WEXITED | WNOHANG | WNOWAIT) != 0 || end.si_pid == 0) {
        return false;
      }
      collect(child.first);
      if (end.si_code != CLD_EXITED) {
        failure = concat("process ", child.second, " was ended by signal ", end.si_status, " (",
                         strsignal(end.si_status), ")");
      } else if (end.si_status != 0 && failure.empty()) {
        failure = concat("process ", child.second, " exited with status ", end.si_status);
      }
      return true;
    });
    return failure;
  }

 private:
  void collect(pid_t child) const {
    kill_session(child);  // Before the wait, while the session's id is still its.
    watchdog_.forget(child);
    waitpid(child, nullptr, 0);
  }

  Watchdog watchdog_;
  std::map<pid_t, std::int64_t> running_;
};

}  // namespace

void run_job(const Command& command) {
  const BlockedSignals signals;
  const ScratchFolder scratch(command.sandbox != nullptr ? command.sandbox->writable()
                                                         : std::filesystem::temp_directory_path());
  Command launched = command;
  launched.variables["WORLD_SIZE"] = launched.variables["LOCAL_WORLD_SIZE"] =
      std::to_string(command.processes);
  launched.variables["DETDDP_STORE_FILE"] = scratch.path() / "store";
  launched.variables["GLOO_SOCKET_IFNAME"] = "lo";

  Children children(scratch.path());
  for (std::int64_t process = 0; process < command.processes; ++process) {
    children.start(launched, process, signals);
  }

  std::string failure;
  Clock::time_point failed_at;
  bool asked_to_end = false;
  int stop_signal = 0;
  while (children.any()) {
    if (const int signal = signals.next(); signal > 0 && signal != SIGCHLD) {
      children.signal(signal);
      stop_signal = signal == SIGTERM || signal == SIGINT ? signal : stop_signal;
    }
    if (std::string found = children.reap(); failure.empty()) {
      failure = std::move(found);
      failed_at = Clock::now();
    } else if (Clock::now() - failed_at > kTimeToExplain + kTimeToEnd) {
      children.signal(SIGKILL);
    } else if (Clock::now() - failed_at > kTimeToExplain && !std::exchange(asked_to_end, true)) {
      children.signal(SIGTERM);
      children.signal(SIGCONT);
    }
  }
  if (!failure.empty() && stop_signal != 0) {
    throw Interrupted(stop_signal);
  }
  if (!failure.empty()) {
    fail(failure);
  }
}

}  // namespace detddp::cli
