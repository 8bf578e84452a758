#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <string>

#include "device/nccl.h"
#include "support/programs.h"

namespace detddp::test {

/// Stands in for NCCL, between threads or processes: each message is a file. It throws on a call
/// that NCCL's manual forbids, and on a receive of another length than its send.
class FileNccl final : public detail::Nccl {
 public:
  std::string unique_id() override;
  void group_start() override;
  void group_end() override;
  void init_rank(Comm& comm, std::int64_t ranks, const std::string& id, std::int64_t rank) override;
  void send(Comm comm, std::span<const std::byte> bytes, std::int64_t peer,
            c10::Stream stream) override;
  void receive(Comm comm, std::span<std::byte> bytes, std::int64_t peer,
               c10::Stream stream) override;
  bool is_ready(Comm comm) override;
  void abort(Comm comm) noexcept override;

  /// An abort frees the streams.
  bool has_finished() const { return !streams_hang || open_communicators == 0; }
  /// Removes the communicators' folders. Returns the messages in them that nobody received.
  std::int64_t clear();

  /// After this many more groups, every communicator reports an asynchronous error.
  std::atomic<std::int64_t> groups_until_error = INT64_MAX;
  std::atomic<bool> streams_hang = false;
  std::atomic<std::int64_t> open_communicators = 0;

 private:
  std::mutex mutex_;
  std::list<ScratchFolder> folders_;
};

}  // namespace detddp::test
