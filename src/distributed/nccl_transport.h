#pragma once

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <string>

#include "device/nccl.h"
#include "distributed/process_group.h"

namespace detddp::detail {

/// Moves bytes between one GPU of each process. With one communicator in a process, no group is
/// ever partly launched, and no abort waits for another.
///
/// Any error or timeout aborts the communicator, which frees the stream, and throws `Error`, as
/// does every later call.
class NcclTransport final : public Transport {
 public:
  /// Every process calls it. Transfers run on `stream`.
  NcclTransport(Nccl& nccl, ProcessGroup& hosts, c10::Stream stream,
                std::chrono::milliseconds timeout);
  ~NcclTransport() override { close("the job has ended"); }

  void synchronize() override;
  void close(const std::string& reason) noexcept override;

 private:
  void run(const Transfers& transfers) override;
  void in_one_group(c10::function_ref<void()> calls);
  void poll(c10::function_ref<bool()> is_done);
  void attempt(c10::function_ref<void()> work);

  Nccl* nccl_;
  c10::Stream stream_;
  std::chrono::milliseconds timeout_;
  Nccl::Comm comm_ = nullptr;
  std::string failure_;
};

}  // namespace detddp::detail
