#pragma once

#include <detddp/job.h>

#include <memory>

namespace detddp {

/// While it lives, SIGTERM and SIGINT ask the run to stop, so that it can save first.
/// A second SIGINT ends the process at once.
class StopSignal {
 public:
  explicit StopSignal(const Job& job);
  ~StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;

  /// The number of a signal that any process has received, or 0. Every process calls it, so all
  /// stop at the same step.
  int received() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace detddp
