// What a steady step asks of the null GPU, in one layout. scripts/gpu_counts.sh runs all of them.

#include <fmt/format.h>

#include <iostream>

#include "null_gpu/probe.h"
#include "runtime/runtime.h"
#include "support/error.h"
#include "train/steps.h"

namespace {

constexpr int kWarmUpSteps = 3;

struct Layout {
  std::string name;
  bool with_copies;
};

void count_step(const std::string& workload, const Layout& layout, const bench::Stepper& stepper,
                const detddp::detail::ProcessGroup& group) {
  const auto gloo_rounds = [&] { return group.alone() ? 0 : group.transport().rounds(); };
  for (int step = 0; step < kWarmUpSteps; ++step) {
    stepper.step();
  }
  const null_gpu::Counts before = null_gpu::probe().counts();
  const std::int64_t rounds = gloo_rounds();
  stepper.step();
  const null_gpu::Counts counts = null_gpu::probe().counts() - before;
  if (group.process() == 0) {
    std::cout << fmt::format("{} {} launches={} waits={} gloo={} nccl={}{}\n", workload,
                             layout.name, counts.launches, counts.waits, gloo_rounds() - rounds,
                             counts.groups,
                             layout.with_copies ? fmt::format(" copies={}", counts.copies) : "");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const bool with_copies = arguments.size() == 2 && arguments[1] == "--copies";
  if (arguments.size() != (with_copies ? 2 : 1)) {
    detddp::detail::fail("usage: null-gpu gpu_counts plain|detddp [--copies]");
  }
  null_gpu::probe();
  for (const std::string workload : bench::Workload::kNames) {
    if (arguments[0] == "plain") {
      count_step(workload, {"plain", with_copies}, bench::plain_stepper({workload}, 1, c10::kCUDA),
                 detddp::detail::ProcessGroup());
      continue;
    }
    const detddp::Job job(detddp::JobOptions(1, detddp::available_gpus()).device(c10::kCUDA));
    count_step(workload, {fmt::format("{}x{}", job.processes(), job.devices().size()), with_copies},
               bench::detddp_stepper({workload}, job),
               detddp::detail::Runtime::of(job)->process_group());
  }
} catch (...) {
  std::cerr << "error: " + detddp::detail::describe(std::current_exception()) + "\n";
  return 2;
}
