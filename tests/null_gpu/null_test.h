#pragma once

#include "null_gpu/probe.h"
#include "support/checks.h"
#include "support/models.h"
#include "support/programs.h"

namespace detddp::test {

inline c10::Device cuda(c10::DeviceIndex index = 0) { return {c10::kCUDA, index}; }

/// On the first `gpus` GPUs, which the launcher's processes share out.
inline JobOptions on_null_gpus(std::int64_t replicas, std::int64_t gpus) {
  std::vector<std::int64_t> devices(gpus);
  std::iota(devices.begin(), devices.end(), 0);
  return JobOptions(1, replicas).device(c10::kCUDA).devices(devices);
}

template <typename Work>
null_gpu::Counts counts_of(const Work& work) {
  const null_gpu::Counts before = null_gpu::probe().counts();
  work();
  return null_gpu::probe().counts() - before;
}

/// Fails a test in which the null GPU saw misuse.
struct NullTest : testing::Test {
  void SetUp() override { null_gpu::probe(); }
  void TearDown() override { EXPECT_EQ(null_gpu::probe().take_misuses(), ""); }
};

}  // namespace detddp::test
