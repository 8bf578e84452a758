#pragma once

#include <detddp/job.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <chrono>

namespace detddp::detail {

/// LibTorch's Gloo process group, connected as `connect_gloo` describes.
c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Rendezvous& rendezvous, bool on_one_host,
                                                    std::chrono::milliseconds timeout);

}  // namespace detddp::detail
