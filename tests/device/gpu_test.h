#pragma once

// Suites named Device* run twice: on the simulator, and with DETDDP_TEST_GPU set, on real GPUs.

#include "device/simulator/simulator.h"
#include "support/checks.h"
#include "support/models.h"
#include "support/variables.h"

namespace detddp::test {

using Indices = std::vector<std::int64_t>;

inline bool on_real_gpus() { return detail::variable("DETDDP_TEST_GPU").has_value(); }
inline c10::DeviceType gpu_type() { return on_real_gpus() ? c10::kCUDA : Simulator::kType; }
inline c10::Device gpu(c10::DeviceIndex index = 0) { return {gpu_type(), index}; }

inline JobOptions on_gpus(std::int64_t replicas, const Indices& devices, std::uint64_t seed = 1) {
  return JobOptions(seed, replicas).device(gpu_type()).devices(devices);
}

/// Choices of GPUs, as far as there are enough.
inline std::vector<Indices> gpu_layouts() {
  std::vector<Indices> layouts = {{0}, {1}, {0, 1}, {2, 0, 1}, {0, 1, 2, 3, 4, 5, 6, 7}};
  std::erase_if(layouts,
                [](const Indices& each) { return std::ranges::max(each) >= available_gpus(); });
  return layouts;
}

struct GpuTest : testing::Test {
  void SetUp() override {
    if (available_gpus() == 0) {
      GTEST_SKIP() << "needs a GPU, and a build with CUDA";
    }
  }
  void TearDown() override {
    if (!on_real_gpus()) {
      EXPECT_EQ(Simulator::instance().nccl().open_communicators, 0);
      EXPECT_EQ(Simulator::instance().nccl().clear(), 0) << "a send was never received";
    }
  }
};

/// Trains on the first `gpus` GPUs, shared out among the launcher's processes. Returns a digest.
std::string train_on_gpus(std::int64_t gpus, BatchNormPolicy policy);

}  // namespace detddp::test
