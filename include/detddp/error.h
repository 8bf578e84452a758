#pragma once

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

namespace detddp {

/// What detddp throws. The message names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A failure while computing or loading one replica's shard. Of several, the lowest rank's.
class ReplicaError : public Error {
 public:
  ReplicaError(const std::string& message, std::int64_t rank, std::exception_ptr cause)
      : Error(message), rank_(rank) {
    cause_ = std::move(cause);
  }

  std::int64_t rank() const noexcept { return rank_; }

  /// The original exception, or null if it was thrown in another process.
  std::exception_ptr cause() const noexcept { return cause_; }

 private:
  std::int64_t rank_;
  std::exception_ptr cause_;
};

/// Thrown by the first training call that `DETDDP_STOP_AFTER` does not allow, so that the program
/// can unwind. The job has ended by then. Like Python's `SystemExit` it is no error, and so no
/// `std::exception`: if nothing catches it, the process ends with status 0, without running
/// destructors.
struct StopRequested {};

}  // namespace detddp
