#include "runtime/cores.h"

#include <sched.h>
#include <tbb/info.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <string>

namespace detddp::detail {
namespace {

namespace fs = std::filesystem;

// No limit is "max" in version 2, which leaves 0 here, and -1 in version 1.
std::optional<CpuQuota> quota_of(const fs::path& cgroup) {
  const auto read = [&](const char* name, auto&... numbers) {
    std::ifstream file(cgroup / name);
    file.imbue(std::locale::classic());
    (file >> ... >> numbers);
  };
  double quota = 0;
  double period = 0;
  read("cpu.max", quota, period);
  read("cpu.cfs_quota_us", quota);
  read("cpu.cfs_period_us", period);
  return quota > 0 && period > 0 ? std::optional(CpuQuota{cgroup, quota / period}) : std::nullopt;
}

// The processes on this host, itself included, that pass the same `resource`.
std::int64_t count_sharers(ProcessGroup& group, std::string_view resource) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string own = std::string(host.data(), host.size()).append(resource);
  return std::ranges::count(group.all_gather({"Job"}, own), own);
}

}  // namespace

std::optional<CpuQuota> read_cpu_quota(const fs::path& root) {
  std::optional<CpuQuota> smallest;
  std::ifstream memberships(root / "proc/self/cgroup");
  // Each line is "ID:CONTROLLERS:PATH". Version 2 lists no controllers.
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    const fs::path mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    for (fs::path cgroup = path;; cgroup = cgroup.parent_path()) {
      const auto quota = quota_of(mount / cgroup.relative_path());
      // Of equal ones the outermost, which the most processes share.
      if (quota && (!smallest || quota->cores <= smallest->cores)) {
        smallest = quota;
      }
      if (!cgroup.has_relative_path()) {
        break;
      }
    }
  }
  return smallest;
}

std::int64_t share_of_cores(ProcessGroup& group) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  std::int64_t cores =
      tbb::info::default_concurrency() /
      count_sharers(group, {reinterpret_cast<const char*>(&allowed), sizeof(allowed)});
  const auto quota = read_cpu_quota();
  const std::int64_t sharers = count_sharers(group, quota ? quota->cgroup.string() : "");
  if (quota) {
    cores = std::min<std::int64_t>(cores, std::llround(std::ceil(quota->cores)) / sharers);
  }
  return std::max<std::int64_t>(1, cores);
}

}  // namespace detddp::detail
