#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>

#include "distributed/launch.h"

namespace detddp::detail {

/// The store that the launcher's variables name. Throws `Error` if it cannot be served or reached.
c10::intrusive_ptr<c10d::Store> open_store(const Launch& launch, std::chrono::milliseconds timeout);

}  // namespace detddp::detail
