#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "distributed/transport.h"
#include "support/fields.h"

namespace detddp::detail {

/// Identifies a collective call. Processes whose fingerprints differ are out of step.
struct CollectiveFingerprint {
  /// Such as "barrier". It states whatever decides the sizes of the transfers that follow.
  std::string what;
  /// Draws taken from the main random stream.
  std::uint64_t main_draws = 0;
  /// A hash of some of the called model's weights.
  std::uint64_t weights = 0;
};

/// Throws `Error`, naming the first difference, unless all are the same. They are by process.
void check_same_call(std::span<const CollectiveFingerprint> calls);

/// Collectives of bytes that first check that every process is making the same call. A mismatch
/// throws `Error` in every process and leaves the group usable.
class ProcessGroup {
 public:
  /// Without a transport, the process is alone.
  explicit ProcessGroup(std::unique_ptr<Transport> transport = nullptr);

  std::int64_t process() const { return alone() ? 0 : transport_->process(); }
  std::int64_t processes() const { return alone() ? 1 : transport_->processes(); }
  bool alone() const { return transport_ == nullptr; }
  /// Between the hosts. There is none if the process is alone.
  Transport& transport() const { return *transport_; }

  /// Every process's payload, by process. Lengths may differ.
  std::vector<std::string> all_gather(const CollectiveFingerprint& call, std::string_view payload);
  void agree(const CollectiveFingerprint& call) { all_gather(call, {}); }
  /// Throws `Error`, naming the first field that differs between processes, and then `remedy`.
  void compare(const CollectiveFingerprint& call, const Fields& fields, std::string_view remedy);

  /// It relies on an earlier call to have agreed on the size.
  void broadcast(std::span<std::byte> bytes, std::int64_t root);

  /// Every process calls it, before any calls `skip`.
  void allow_skipping();
  /// In place of `agree`, for a call that does not wait for the other processes.
  void skip(const CollectiveFingerprint& call);
  /// Throws `Error` if the previous process waits in a collective where this one skipped, so that
  /// each would wait for the other until the timeout. Any thread may call it.
  void check_skipped_calls() const;

  void close(const std::string& reason) noexcept;

 private:
  struct Calls {
    std::mutex mutex;
    std::int64_t begun = 0;
    std::int64_t skipped = 0;
    std::string last_skipped;
  };

  void note_begin(const CollectiveFingerprint& call);

  std::unique_ptr<Transport> transport_;
  /// Null unless skipping is allowed.
  std::unique_ptr<Calls> calls_;
};

}  // namespace detddp::detail
