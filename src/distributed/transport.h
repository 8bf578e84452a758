#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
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

/// Moves bytes between the processes of a job: in host memory over Gloo, or in GPU memory over
/// NCCL. It never adds, since the reductions of both pick their order from message size and
/// topology. One thread uses it at a time.
class Transport {
 public:
  Transport(std::int64_t process, std::int64_t processes)
      : process_(process), processes_(processes) {}
  virtual ~Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  std::int64_t process() const { return process_; }
  std::int64_t processes() const { return processes_; }

  /// Runs all these transfers at once, or on a GPU queues them. Between two processes, sends and
  /// receives pair up in order and must be equally long. Throws `Error` if a process is gone or
  /// late, which closes the transport.
  void exchange(Transfers transfers);
  /// Returns once all that is queued is done.
  virtual void synchronize() {}
  /// Ends the connections. A process that still waits for this one fails with `reason`.
  virtual void close(const std::string& reason) noexcept = 0;
  /// Why a process has gone, if one has. It does not wait, and any thread may call it, but seldom:
  /// each call keeps a little memory.
  virtual std::optional<std::string> find_lost_process() { return std::nullopt; }

  // Notes reach a process whatever it is doing. Each goes to the next process, in a ring.
  virtual void listen_for_notes() {}
  /// Of at most 512 bytes. An exchange with the next process must come between two.
  virtual void send_note(std::string_view /*note*/) {}
  /// Padded with zeros, or empty if none has come. Any thread may call it.
  virtual std::string last_note() { return {}; }

  std::uint64_t bytes_sent() const { return bytes_sent_; }
  /// The exchanges so far that were not empty.
  std::int64_t rounds() const { return rounds_; }

 private:
  /// There is at least one transfer, and none is empty.
  virtual void run(const Transfers& transfers) = 0;

  std::int64_t process_;
  std::int64_t processes_;
  std::uint64_t bytes_sent_ = 0;
  std::int64_t rounds_ = 0;
};

}  // namespace detddp::detail
