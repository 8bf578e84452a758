#include "device/simulator/simulator.h"

#include "device/kernel_accesses.h"
#include "device/streams.h"

namespace detddp::test {

Simulator& Simulator::instance() {
  static Simulator* const simulator = [] {
    register_simulated_backend();
    auto* made = new Simulator();
    detail::accelerator() = made;
    return made;
  }();
  return *simulator;
}

void Simulator::launch(c10::Device device, const detail::Kernel& kernel) {
  const auto run = [&](const auto& body) {
    KernelAccesses{detail::current_stream(device)}(body);
    const std::uint64_t threads = grid_threads;
    for (std::uint64_t thread = threads; thread-- > 0;) {
      body({thread, threads});
    }
  };
  std::visit(run, kernel);
}

}  // namespace detddp::test
