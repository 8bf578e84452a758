#include "runtime/cores.h"

#include "support/checks.h"
#include "support/programs.h"

namespace detddp::test {
namespace {

// Zero if there is no quota.
double quota_with(const std::string& memberships, const Variables& files) {
  const ScratchFolder root;
  write_file(root.path() / "proc/self/cgroup", memberships);
  for (const auto& [name, text] : files) {
    write_file(root.path() / "sys/fs/cgroup" / name, text);
  }
  return detail::read_cpu_quota(root.path()).value_or(detail::CpuQuota()).cores;
}

TEST(CpuQuota, IsTheSmallestOfTheCgroupAndItsAncestors) {
  const std::string version_2 = "0::/pods/pod/container\n";
  EXPECT_EQ(quota_with(version_2, {{"pods/pod/container/cpu.max", "max 100000\n"}}), 0);
  EXPECT_EQ(quota_with(version_2, {{"pods/pod/container/cpu.max", "max 100000\n"},
                                   {"pods/pod/cpu.max", "250000 100000\n"},
                                   {"pods/cpu.max", "800000 100000\n"}}),
            2.5);
  EXPECT_EQ(quota_with("0::/\n", {{"cpu.max", "50000 100000\n"}}), 0.5);
  EXPECT_EQ(quota_with("5:cpuset:/other\n4:cpu,cpuacct:/job/step\n",
                       {{"cpu/job/step/cpu.cfs_quota_us", "-1\n"},
                        {"cpu/job/step/cpu.cfs_period_us", "100000\n"},
                        {"cpu/job/cpu.cfs_quota_us", "300000\n"},
                        {"cpu/job/cpu.cfs_period_us", "100000\n"},
                        {"cpu/other/cpu.cfs_quota_us", "100000\n"},
                        {"cpu/other/cpu.cfs_period_us", "100000\n"}}),
            3);
}

}  // namespace
}  // namespace detddp::test
