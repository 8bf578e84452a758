#include "device/simulator/file_nccl.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <deque>
#include <map>

#include "device/simulator/simulator.h"
#include "device/timeline.h"

namespace detddp::test {
namespace {

namespace fs = std::filesystem;
using detail::fail;

thread_local bool in_group = false;

struct FileComm {
  struct Awaited {
    fs::path file;
    std::span<std::byte> bytes;
    c10::Stream stream;
  };

  // Checks a transfer, and names its message.
  fs::path next_file(std::int64_t peer, bool sends, c10::Stream stream) {
    if (!in_group || busy) {
      fail("stand-in: a transfer ", busy ? "before the last group was ready" : "outside a group");
    }
    if (peer < 0 || peer >= ranks || peer == rank || stream.device() != device) {
      fail("stand-in: rank ", rank, " named the peer ", peer, " on ", stream);
    }
    grouped.push_back(this);
    return folder / detail::concat(sends ? rank : peer, "-", sends ? peer : rank, "-",
                                   counts[{peer, sends}]++);
  }

  static inline thread_local std::vector<FileComm*> grouped;

  fs::path folder;
  std::int64_t ranks;
  std::int64_t rank;
  c10::Device device;
  std::map<std::pair<std::int64_t, bool>, std::int64_t> counts;
  std::deque<Awaited> awaited;
  bool busy = false;
};

FileComm& of(detail::Nccl::Comm comm) { return *static_cast<FileComm*>(comm); }

}  // namespace

std::string FileNccl::unique_id() {
  const std::scoped_lock lock(mutex_);
  return folders_.emplace_back().path();
}

void FileNccl::group_start() {
  if (std::exchange(in_group, true)) {
    fail("stand-in: a group was left open");
  }
}

void FileNccl::group_end() {
  if (!std::exchange(in_group, false)) {
    fail("stand-in: no group is open");
  }
  for (FileComm* communicator : std::exchange(FileComm::grouped, {})) {
    communicator->busy = true;
  }
  --groups_until_error;
}

void FileNccl::init_rank(Comm& comm, std::int64_t ranks, const std::string& id, std::int64_t rank) {
  if (!in_group) {
    fail("stand-in: a communicator was made outside a group");
  }
  const c10::Device device = c10::impl::VirtualGuardImpl(Simulator::kType).getDevice();
  comm = FileComm::grouped.emplace_back(new FileComm{id, ranks, rank, device});
  ++open_communicators;
}

void FileNccl::send(Comm comm, std::span<const std::byte> bytes, std::int64_t peer,
                    c10::Stream stream) {
  const fs::path file = of(comm).next_file(peer, true, stream);
  Timeline::instance().access(stream, bytes.data(), bytes.size(), false);
  write_file(file.string() + ".part", {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  fs::rename(file.string() + ".part", file);
}

void FileNccl::receive(Comm comm, std::span<std::byte> bytes, std::int64_t peer,
                       c10::Stream stream) {
  of(comm).awaited.push_back({of(comm).next_file(peer, false, stream), bytes, stream});
}

// Bytes arrive only here, so a kernel that did not wait for this reads the wrong ones.
bool FileNccl::is_ready(Comm comm) {
  if (in_group || groups_until_error < 0) {
    fail(in_group ? "stand-in: a wait inside a group" : "remote process exited");
  }
  auto& awaited = of(comm).awaited;
  for (; !awaited.empty() && fs::exists(awaited.front().file); awaited.pop_front()) {
    const auto& [file, bytes, stream] = awaited.front();
    const std::string message = read_file(file);
    if (message.size() != bytes.size()) {
      fail("stand-in: a send of ", message.size(), " bytes met a receive of ", bytes.size());
    }
    Timeline::instance().access(stream, bytes.data(), bytes.size(), true);
    std::memcpy(bytes.data(), message.data(), bytes.size());
    fs::remove(file);
  }
  of(comm).busy = !awaited.empty();
  return awaited.empty();
}

void FileNccl::abort(Comm comm) noexcept {
  delete &of(comm);
  --open_communicators;
}

std::int64_t FileNccl::clear() {
  const std::scoped_lock lock(mutex_);
  std::int64_t left = 0;
  for (const ScratchFolder& folder : std::exchange(folders_, {})) {
    left += std::distance(fs::directory_iterator(folder.path()), {});
  }
  return left;
}

}  // namespace detddp::test
