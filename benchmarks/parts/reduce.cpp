// detddp's fixed-order sum beside Gloo's own all-reduce. Start it with `detddp run -n N`.

#include <ATen/ATen.h>
#include <detddp/detddp.h>
#include <fmt/format.h>

#include <iostream>

#include "distributed/descriptors.h"
#include "distributed/gloo_backend.h"
#include "distributed/store.h"
#include "parts/parts.h"
#include "runtime/runtime.h"
#include "support/error.h"
#include "timing.h"

void bench::reduction() {
  namespace detail = detddp::detail;
  constexpr std::int64_t kBytes = 25'000'000;
  detddp::detail::survive_sigpipe();
  const detail::Launch launch = detail::read_launch();
  if (launch.processes < 2) {
    detail::fail("this needs several processes; start it with detddp run -n 2 --");
  }
  const detddp::Job job(detddp::JobOptions(1, launch.processes));
  const auto timeout = job.options().timeout();
  const auto gloo = detail::make_gloo_backend(
      {detail::open_store(launch, timeout), launch.process, launch.processes}, launch.on_one_host,
      timeout);

  const at::Tensor values = at::randn({kBytes / 4});
  std::vector<at::Tensor> in_place{at::zeros_like(values)};
  const auto milliseconds_of = [&](const auto& reduce) {
    detddp::barrier(job);
    return 1e3 * seconds_of([&] {
             reduce();
             detddp::barrier(job);
           });
  };
  const auto [ours, theirs] = side_by_side(
      61, [&] { return milliseconds_of([&] { detddp::sum(job, values); }); },
      [&] { return milliseconds_of([&] { gloo->allreduce(in_place)->wait(); }); });

  const detail::Transport& transport = detail::Runtime::of(job)->process_group().transport();
  const std::uint64_t before = transport.bytes_sent();
  detddp::sum(job, values);
  if (job.process() == 0) {
    std::cout << fmt::format(
        "25 MB on {} processes: detddp {:.1f} ms, Gloo {:.1f} ms, ratio {:.2f}; each sent {} "
        "bytes, a ring {}\n",
        job.processes(), ours, theirs, ours / theirs, transport.bytes_sent() - before,
        2 * kBytes * (job.processes() - 1) / job.processes());
  }
}
