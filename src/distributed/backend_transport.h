#pragma once

#include <detddp/job.h>

#include <chrono>
#include <memory>

#include "distributed/transport.h"

namespace detddp::detail {

/// Connects every pair of processes over Gloo: on the interface that GLOO_SOCKET_IFNAME names,
/// else on loopback if they are `on_one_host`, else at the address of this host's name.
std::unique_ptr<Transport> connect_gloo(const Rendezvous& rendezvous, bool on_one_host,
                                        std::chrono::milliseconds timeout);

}  // namespace detddp::detail
