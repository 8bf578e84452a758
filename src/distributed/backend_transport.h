#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <chrono>
#include <memory>

#include "distributed/transport.h"

namespace detddp::detail {

/// A transport for host memory, over the backend's `send` and `recv`. It needs these as Gloo has
/// them: with tags, and with a wait that closes the connections when it times out.
std::unique_ptr<Transport> make_backend_transport(c10::intrusive_ptr<c10d::Backend> backend,
                                                  std::chrono::milliseconds timeout);

}  // namespace detddp::detail
