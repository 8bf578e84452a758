#pragma once

#include <detddp/job.h>

#include <chrono>

namespace detddp::detail {

/// Waits until every process has arrived, and returns a part of the store that no earlier job or
/// restart has used. Throws `Error` in every process that arrived if one is absent, two have the
/// same index, or they disagree on their number.
c10::intrusive_ptr<c10d::Store> join_rendezvous(const Rendezvous& rendezvous,
                                                std::chrono::milliseconds timeout);

}  // namespace detddp::detail
