#include "cli/sandbox.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "cli/overlay.h"
#include "support/error.h"

namespace detddp::cli {
namespace {

// Of landlock(7), which older C libraries do not declare.
constexpr long kCreateRuleset = 444;
constexpr long kAddRule = 445;
constexpr long kRestrictSelf = 446;
constexpr int kPathBeneath = 1;
struct [[gnu::packed]] PathRule {
  std::uint64_t allowed;
  std::int32_t folder;
};

// Writing, removing and making files, and in later versions moving and truncating them.
std::uint64_t rights_to_change(long version) {
  return 0x1ff2U | (version >= 2 ? 0x2000U : 0U) | (version >= 3 ? 0x4000U : 0U);
}

}  // namespace

Sandbox::Sandbox(std::filesystem::path writable, std::optional<Kind> kind)
    : writable_(std::move(writable)) {
  if (kind.value_or(Kind::Overlay) == Kind::Overlay && make_overlay()) {
    kind_ = Kind::Overlay;
  } else if (kind.value_or(Kind::ReadOnly) == Kind::ReadOnly && make_read_only()) {
    kind_ = Kind::ReadOnly;
  } else if (kind != Kind::None) {
    detail::fail(
        "this system does not allow ",
        !kind                   ? "mount namespaces or Landlock"
        : kind == Kind::Overlay ? "mount namespaces"
                                : "Landlock",
        ", so nothing would keep the program from your files; move your checkpoints out of "
        "its reach, and give --sandbox none");
  }
}

// A child makes the namespaces, since this process must stay outside, and waits until they are
// open.
bool Sandbox::make_overlay() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return false;
  }
  char ready = 0;
  const pid_t child = fork();
  if (child == 0) {
    close(ends[0]);
    try {
      if (enter_overlay(writable_) && write(ends[1], &ready, 1) == 1) {
        _exit(read(ends[1], &ready, 1) < 0 ? 1 : 0);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the parent gets no answer.
    }
    _exit(1);
  }
  close(ends[1]);
  {
    const detail::File to_child(ends[0], "the sandbox");
    if (child > 0 && TEMP_FAILURE_RETRY(read(ends[0], &ready, 1)) == 1) {
      const std::filesystem::path spaces = detail::concat("/proc/", child, "/ns");
      if (std::filesystem::read_symlink(spaces / "user") !=
          std::filesystem::read_symlink("/proc/self/ns/user")) {
        users_.emplace(spaces / "user", O_RDONLY);
      }
      mounts_.emplace(spaces / "mnt", O_RDONLY);
    }
  }
  if (child > 0) {
    waitpid(child, nullptr, 0);
  }
  return mounts_.has_value();
}

bool Sandbox::make_read_only() {
  const long version = syscall(kCreateRuleset, nullptr, 0, /*LANDLOCK_CREATE_RULESET_VERSION*/ 1);
  const std::uint64_t rights = rights_to_change(version);
  const auto ruleset =
      static_cast<int>(version > 0 ? syscall(kCreateRuleset, &rights, sizeof(rights), 0) : -1);
  if (ruleset < 0) {
    return false;
  }
  ruleset_.emplace(ruleset, "the sandbox");
  std::filesystem::create_directories(writable_ / "tmp");
  // GPUs are written to, and NCCL makes files in /dev/shm.
  return std::ranges::all_of(std::array<std::filesystem::path, 3>{writable_, "/dev", "/proc"},
                             [&](const auto& path) {
                               const detail::File folder(path, O_PATH | O_DIRECTORY);
                               const PathRule rule{rights, folder.descriptor()};
                               return syscall(kAddRule, ruleset, kPathBeneath, &rule, 0) == 0;
                             });
}

bool Sandbox::enter() const {
  if (mounts_) {
    return (!users_ || setns(users_->descriptor(), CLONE_NEWUSER) == 0) &&
           setns(mounts_->descriptor(), CLONE_NEWNS) == 0 && chdir(working_folder_.c_str()) == 0 &&
           setenv("DETDDP_OVERLAY_MARK", overlay_mark(writable_).c_str(), /*replace=*/1) == 0;
  }
  return !ruleset_ || (setenv("TMPDIR", (writable_ / "tmp").c_str(), /*replace=*/1) == 0 &&
                       prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
                       syscall(kRestrictSelf, ruleset_->descriptor(), 0) == 0);
}

}  // namespace detddp::cli
