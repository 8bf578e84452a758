#pragma once

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "device/nccl.h"
#include "transport/communicator.h"

namespace detddp::detail {

/// Moves bytes between the GPUs of a job, each of which is an NCCL rank.
///
/// One thread drives all of the process's GPUs, with each round in one group, as NCCL asks. Any
/// error or timeout aborts the communicators, which frees the streams, and throws `Error`, as does
/// every later call.
class NcclTransport {
 public:
  /// Every process calls it. `devices` become the ranks from `first_rank` on.
  NcclTransport(Nccl& nccl, Communicator& processes, std::span<const c10::Device> devices,
                std::int64_t first_rank, std::int64_t ranks, std::chrono::milliseconds timeout);
  ~NcclTransport() { abort("the job has ended"); }
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  /// By device: the streams that transfers run on.
  const std::vector<c10::Stream>& streams() const { return streams_; }

  /// Queues one round, with transfers for each device. Empty ones are skipped.
  void exchange(std::span<const Transfers> by_device);
  /// Returns once the streams have done all that is queued.
  void wait();
  void abort(const std::string& reason) noexcept;

 private:
  void in_one_group(c10::function_ref<void()> calls);
  void poll(c10::function_ref<bool()> is_done);
  void attempt(c10::function_ref<void()> work);

  Nccl* nccl_;
  std::chrono::milliseconds timeout_;
  std::vector<c10::Stream> streams_;
  std::vector<Nccl::Comm> comms_;
  std::string failure_;
};

}  // namespace detddp::detail
