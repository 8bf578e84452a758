#include "support/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "support/error.h"

namespace detddp::detail {

using Status = struct stat;

// Non-blocking, so that opening a named pipe by mistake returns.
File::File(std::filesystem::path path, int flags)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {
  if (descriptor_ < 0) {
    fail_to("open");
  }
}

File::~File() { close(descriptor_); }

void File::fail_to(const char* verb) const {
  const int error = errno;
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  fail("cannot ", verb, " ", path_.string(), ": ", std::generic_category().message(error),
       full ? "; free some space, or choose another disk" : "; check the path and its permissions");
}

std::uint64_t File::size() const {
  Status status{};
  if (fstat(descriptor_, &status) != 0) {
    fail_to("examine");
  }
  if (!S_ISREG(status.st_mode)) {
    fail(path_.string(), " is not a regular file; give the path of one");
  }
  return status.st_size;
}

void File::read(std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(descriptor_, bytes.data(), bytes.size()));
    if (count < 0) {
      fail_to("read");
    }
    if (count == 0) {
      fail(path_.string(), " shrank while it was being read; try again once nothing writes to it");
    }
    bytes = bytes.subspan(count);
  }
}

void File::write(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), bytes.size()));
    if (count < 0) {
      fail_to("write");
    }
    bytes = bytes.subspan(count);
  }
}

void File::seek(std::uint64_t offset) const {
  if (lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0) {
    fail_to("seek in");
  }
}

void File::truncate() const {
  if (ftruncate(descriptor_, 0) != 0) {
    fail_to("empty");
  }
}

// Some file systems cannot sync a folder, and say EINVAL.
void File::sync() const {
  if (fsync(descriptor_) != 0 && errno != EINVAL) {
    fail_to("sync");
  }
}

// A file system without locks, as some cluster ones are, gives another error and is let through.
bool File::try_lock() const {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return false;
  }
  Status opened{};
  Status named{};
  return fstat(descriptor_, &opened) == 0 && stat(path_.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace detddp::detail
