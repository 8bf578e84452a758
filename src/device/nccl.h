#pragma once

#include <c10/core/Stream.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace detddp::detail {

/// The few calls of NCCL that detddp makes, one for one. None blocks, and each throws `Error` if
/// NCCL reports one.
class Nccl {
 public:
  using Comm = void*;

  Nccl() = default;
  virtual ~Nccl() = default;
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;

  virtual std::string unique_id() = 0;
  virtual void group_start() = 0;
  virtual void group_end() = 0;
  /// On the current device. `comm` is valid once the group has ended.
  virtual void init_rank(Comm& comm, std::int64_t ranks, const std::string& id,
                         std::int64_t rank) = 0;
  virtual void send(Comm comm, std::span<const std::byte> bytes, std::int64_t peer,
                    c10::Stream stream) = 0;
  virtual void receive(Comm comm, std::span<std::byte> bytes, std::int64_t peer,
                       c10::Stream stream) = 0;
  /// Whether the last group's work is on its streams. Throws an asynchronous error.
  virtual bool is_ready(Comm comm) = 0;
  virtual void abort(Comm comm) noexcept = 0;
};

}  // namespace detddp::detail
