// detddp's fixed-order sum beside ncclAllReduce. Launch one process for each GPU. `--count`
// only prints their number, and NCCL's version.

#include <c10/cuda/CUDAStream.h>
#include <detddp/detddp.h>
#include <fmt/format.h>
#include <nccl.h>
#include <torch/torch.h>

#include <iostream>

#include "timing.h"

namespace {

constexpr std::int64_t kNumbers = 25'000'000 / 4;

void check(ncclResult_t result) {
  if (result != ncclSuccess) {
    throw std::runtime_error(ncclGetErrorString(result));
  }
}

void measure(const detddp::Job& job) {
  ncclUniqueId id{};
  check(ncclGetUniqueId(&id));
  const torch::Tensor id_bytes = torch::from_blob(&id, {sizeof(id)}, torch::kByte);
  id_bytes.copy_(detddp::broadcast(job, id_bytes));
  ncclComm_t communicator = nullptr;
  check(ncclCommInitRank(&communicator, static_cast<int>(job.processes()), id,
                         static_cast<int>(job.process())));

  const torch::Tensor values = torch::zeros({kNumbers}, job.device());
  const auto all_reduce = [&] {
    check(ncclAllReduce(values.data_ptr(), values.data_ptr(), kNumbers, ncclFloat, ncclSum,
                        communicator, c10::cuda::getCurrentCUDAStream()));
  };
  const auto milliseconds_of = [&](const auto& reduce) {
    detddp::barrier(job);
    return 1e3 * bench::seconds_of([&] {
             reduce();
             torch::cuda::synchronize();
           });
  };
  const auto [ours, theirs] = bench::side_by_side(
      61, [&] { return milliseconds_of([&] { detddp::sum(job, {values}); }); },
      [&] { return milliseconds_of(all_reduce); });
  if (job.process() == 0) {
    std::cout << fmt::format(
        "25 MB on {} GPUs: detddp {:.2f} ms, ncclAllReduce {:.2f} ms, ratio {:.2f}\n",
        job.processes(), ours, theirs, ours / theirs);
  }
  check(ncclCommDestroy(communicator));
}

}  // namespace

int main(int argc, char** /*argv*/) try {
  const std::int64_t gpus = detddp::available_gpus();
  if (argc > 1) {
    int version = 0;
    check(ncclGetVersion(&version));
    std::cout << fmt::format("{} GPUs, NCCL {}\n", gpus, version);
    return 0;
  }
  const detddp::Job job(
      detddp::JobOptions(1, std::max<std::int64_t>(gpus, 1)).device(torch::kCUDA));
  if (job.processes() != gpus) {
    throw std::runtime_error(fmt::format("start it as: detddp run -n {} -- bench_nccl", gpus));
  }
  measure(job);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
