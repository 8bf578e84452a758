#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "distributed/transport.h"
#include "support/fields.h"

namespace detddp::detail {

/// Where a process is in its program. All must be at the same place to communicate.
struct CollectiveFingerprint {
  /// Such as "barrier". It states whatever decides the sizes of the transfers that follow.
  std::string what;
  /// Draws taken from the main random stream.
  std::uint64_t main_draws = 0;
  /// A hash of some of the called model's weights.
  std::uint64_t weights = 0;
};

/// Collectives of bytes that first check that every process is making the same call. A mismatch
/// throws `Error` in every process and leaves the group usable.
class ProcessGroup {
 public:
  /// Without a transport, the process is alone.
  explicit ProcessGroup(std::unique_ptr<Transport> transport = nullptr);

  std::int64_t process() const { return process_; }
  std::int64_t processes() const { return processes_; }
  bool alone() const { return processes_ == 1; }

  /// Every process's payload, by process. Lengths may differ.
  std::vector<std::string> all_gather(const CollectiveFingerprint& call, std::string_view payload);
  void agree(const CollectiveFingerprint& call) { all_gather(call, {}); }
  /// Throws `Error`, naming the first field that differs between processes, and then `remedy`.
  void compare(const CollectiveFingerprint& call, const Fields& fields, std::string_view remedy);

  // These rely on an earlier call to have agreed on their sizes. Empty transfers are skipped.

  void exchange(std::vector<Send> sends, std::vector<Receive> receives);
  void broadcast(std::span<std::byte> bytes, std::int64_t root);

  std::uint64_t bytes_sent() const { return bytes_sent_; }
  /// How often it has waited for the transport.
  std::int64_t rounds() const { return rounds_; }
  void close(const std::string& reason) noexcept;

 private:
  std::unique_ptr<Transport> transport_;
  std::int64_t process_ = 0;
  std::int64_t processes_ = 1;
  std::uint64_t bytes_sent_ = 0;
  std::int64_t rounds_ = 0;
};

}  // namespace detddp::detail
