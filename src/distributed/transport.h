#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace detddp::detail {

struct Send {
  std::int64_t peer;
  std::span<const std::byte> bytes;
};

struct Receive {
  std::int64_t peer;
  std::span<std::byte> bytes;
};

/// What one process sends and receives in one round.
struct Transfers {
  std::vector<Send> sends;
  std::vector<Receive> receives;
};

/// Moves bytes between the processes of a job. It never adds: the reductions of Gloo and NCCL pick
/// their order from message size and topology. One thread uses it at a time.
class Transport {
 public:
  Transport() = default;
  virtual ~Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  virtual std::int64_t process() const = 0;
  virtual std::int64_t processes() const = 0;

  /// Runs all these transfers at once, and returns when they are done. Between two processes,
  /// sends and receives pair up in order and must be equally long; none is empty. Throws `Error`,
  /// naming the process at fault, if one is gone or late. That closes the transport.
  virtual void exchange(std::span<const Send> sends, std::span<const Receive> receives) = 0;

  /// Ends the connections. A process that still waits for this one fails with `reason`.
  virtual void close(const std::string& reason) noexcept = 0;
};

}  // namespace detddp::detail
