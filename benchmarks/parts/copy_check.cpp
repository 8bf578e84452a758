// What it costs a steady step to see that the module has not changed. That is lost in the noise of
// a real step, so it is measured on a call that computes nothing.

#include <detddp/detddp.h>
#include <fmt/format.h>

#include <iostream>

#include "parts/parts.h"
#include "timing.h"
#include "train/workloads.h"

void bench::copy_check() {
  for (const char* name : {"mlp", "cnn", "gpt"}) {
    const Workload workload{name};
    const detddp::Job job(detddp::JobOptions(1, 2).threads(1));
    const auto make = [&] { return workload.make_model(); };
    detddp::DetDDP checked(job, make);
    detddp::DetDDP unchecked(job, make, detddp::DetDDPOptions().check_copies(false));
    const torch::data::Example<> whole = workload.make_batch();
    const auto batch = detddp::scatter(job, whole.data, whole.target);
    const auto step = [&](auto& ddp) {
      ddp.forward_backward(batch, [](auto& replica, auto& shard) {
        return loss_of(replica->forward(shard.data), shard.target);
      });
    };
    const auto idle = [&](auto& ddp) {
      return mean_seconds(100, [&] {
        ddp.forward_backward(
            batch, [](auto& /*replica*/, auto& /*shard*/) { return detddp::Loss::sum({}, 0); });
      });
    };
    step(unchecked);
    const double first = seconds_of([&] { step(checked); });
    const double steady = mean_seconds(10, [&] { step(checked); });
    const auto [with, without] =
        side_by_side(101, [&] { return idle(checked); }, [&] { return idle(unchecked); });
    std::cout << fmt::format(
        "{}: the check adds {:.1f} us to a step of {:.1f} ms, or {:.3f}%; the first takes "
        "{:.1f}x\n",
        name, 1e6 * (with - without), 1e3 * steady, 100 * (with - without) / steady,
        first / steady);
  }
}
