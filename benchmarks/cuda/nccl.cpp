// detddp's fixed-order sum beside ncclAllReduce, over all GPUs. `--count` only prints their number.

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

void measure(int gpus) {
  const detddp::Job job(detddp::JobOptions(1, gpus).device(torch::kCUDA));
  std::vector<torch::Tensor> values;
  for (const c10::Device& device : job.devices()) {
    values.push_back(torch::zeros({kNumbers}, device));
  }
  std::vector<ncclComm_t> comms(gpus);
  check(ncclCommInitAll(comms.data(), gpus, nullptr));
  const auto all_reduce = [&] {
    check(ncclGroupStart());
    for (int gpu = 0; gpu < gpus; ++gpu) {
      void* data = values[gpu].data_ptr();
      check(ncclAllReduce(data, data, kNumbers, ncclFloat, ncclSum, comms[gpu],
                          c10::cuda::getCurrentCUDAStream(values[gpu].device().index())));
    }
    check(ncclGroupEnd());
  };
  const auto milliseconds_of = [&](const auto& reduce) {
    return 1e3 * bench::seconds_of([&] {
             reduce();
             for (int gpu = 0; gpu < gpus; ++gpu) {
               torch::cuda::synchronize(gpu);
             }
           });
  };
  const auto [ours, theirs] = bench::side_by_side(
      61, [&] { return milliseconds_of([&] { detddp::sum(job, values); }); },
      [&] { return milliseconds_of(all_reduce); });
  std::cout << fmt::format(
      "25 MB on {} GPUs: detddp {:.2f} ms, ncclAllReduce {:.2f} ms, ratio {:.2f}\n", gpus, ours,
      theirs, ours / theirs);
  std::ranges::for_each(comms, ncclCommDestroy);
}

}  // namespace

int main(int argc, char** /*argv*/) try {
  const auto gpus = static_cast<int>(detddp::available_gpus());
  if (argc > 1) {
    std::cout << gpus << '\n';
  } else if (gpus < 2) {
    std::cout << "Skipped the comparison with ncclAllReduce, which needs two GPUs.\n";
  } else {
    measure(gpus);
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
