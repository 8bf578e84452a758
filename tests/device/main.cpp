// `device_tests train GPUS` is one process of a test's job, and `device_tests overrun` is a planted
// fault for compute-sanitizer. Anything else goes to GoogleTest.

#include <iostream>
#include <numeric>

#include "device/gpu_test.h"
#include "support/error.h"

namespace detddp::test {

std::string train_on_gpus(std::int64_t gpus, BatchNormPolicy policy) {
  Indices devices(gpus);
  std::iota(devices.begin(), devices.end(), 0);
  return train_noisy_net(Job(on_gpus(7, devices).batchnorm(policy).bucket_bytes(4096)), 1, 1);
}

}  // namespace detddp::test

int main(int argc, char** argv) try {
  namespace test = detddp::test;
  if (!test::on_real_gpus()) {
    test::Simulator::instance();
  }
  if (argc == 2 && std::string_view(argv[1]) == "overrun") {
    const at::Tensor values = torch::zeros({8}, test::gpu());
    auto* data = values.data_ptr<float>();
    detddp::detail::accelerator()->launch(
        test::gpu(), detddp::detail::SumKernel<float>{{data, data}, {0, 1}, 2, data, 9});
    values.cpu();
    return 0;
  }
  if (argc != 3 || std::string_view(argv[1]) != "train") {
    testing::InitGoogleTest(&argc, argv);
    return RUN_ALL_TESTS();
  }
  std::string digests;
  for (const auto policy : {detddp::BatchNormPolicy::Average, detddp::BatchNormPolicy::Sync}) {
    digests += test::train_on_gpus(std::stoll(argv[2]), policy);
  }
  std::cout << digests + "\n";
  if (!test::on_real_gpus()) {
    test::Simulator::instance().nccl().clear();
  }
} catch (...) {
  std::cerr << detddp::detail::describe(std::current_exception()) + "\n";
  return 1;
}
