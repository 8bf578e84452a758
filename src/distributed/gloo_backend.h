#pragma once

#include <detddp/job.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <chrono>

namespace detddp::detail {

/// Connects every pair of processes over LibTorch's Gloo: on the interface that GLOO_SOCKET_IFNAME
/// names, else on loopback if they are `on_one_host`, else at the address of this host's name.
c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Rendezvous& rendezvous, bool on_one_host,
                                                    std::chrono::milliseconds timeout);

}  // namespace detddp::detail
