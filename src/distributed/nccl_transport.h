#pragma once

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <mutex>
#include <optional>
#include <string>

#include "device/nccl.h"
#include "distributed/process_group.h"

namespace detddp::detail {

/// Moves bytes between one GPU of each process. With one communicator in a process, no group is
/// ever partly launched, and no abort waits for another.
///
/// An error, a timeout or a lost process aborts the communicator, which frees the stream, and
/// throws `Error`, as does every later call.
class NcclTransport final : public Transport {
 public:
  using Clock = std::chrono::steady_clock;

  /// Every process calls it. Transfers run on `stream`.
  NcclTransport(Nccl& nccl, ProcessGroup& hosts, c10::Stream stream,
                std::chrono::milliseconds timeout);
  ~NcclTransport() override { close("the job has ended"); }

  void synchronize() override;
  void close(const std::string& reason) noexcept override;

  /// Whether the last group is on the stream. Any thread may call it, and the next.
  bool is_ready();
  /// Throws unless there is still hope for work that has been awaited `since` then.
  void check_progress(Clock::time_point since);

 private:
  void run(const Transfers& transfers) override;
  void in_one_group(c10::function_ref<void()> calls);
  void poll(c10::function_ref<bool()> is_done);
  void attempt(c10::function_ref<void()> work);

  Nccl* nccl_;
  ProcessGroup* hosts_;
  c10::Stream stream_;
  std::chrono::milliseconds timeout_;

  /// One thread at a time may use a communicator.
  std::recursive_mutex mutex_;
  Nccl::Comm comm_ = nullptr;
  std::string failure_;
  /// A wait of this length asks whether all processes are still there.
  Clock::duration patience_ = std::chrono::seconds(1);
  std::optional<std::pair<std::string, Clock::time_point>> lost_process_;
};

}  // namespace detddp::detail
