#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "distributed/process_group.h"

namespace detddp::detail {

struct CpuQuota {
  std::filesystem::path cgroup;
  double cores = 0;
};

/// The smallest quota of this process's cgroup and its ancestors, in version 1 or 2. oneTBB reads
/// only the innermost, while Kubernetes and systemd often set theirs further up.
std::optional<CpuQuota> read_cpu_quota(const std::filesystem::path& root = "/");

/// This process's share of the cores that it may use. Every process calls it.
std::int64_t share_of_cores(ProcessGroup& group);

}  // namespace detddp::detail
