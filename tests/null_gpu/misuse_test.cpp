// Each of the null GPU's checks against a planted fault, beside the same calls made right.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "device/accelerator.h"
#include "device/streams.h"
#include "distributed/nccl_transport.h"
#include "kernels/cuda/launch.h"
#include "null_gpu/null_test.h"
#include "runtime/runtime.h"

namespace detddp::test {
namespace {

using NullMisuse = NullTest;
using detail::current_stream;
using detail::order_after;
using detail::side_stream;

void expect_caught(const std::function<void(bool planted)>& work, Words words) {
  work(false);
  EXPECT_EQ(null_gpu::probe().take_misuses(), "");
  work(true);
  EXPECT_TRUE(mentions(null_gpu::probe().take_misuses(), words));
}

detail::SumKernel<float> doubling_of(const at::Tensor& values) {
  auto* data = values.data_ptr<float>();
  return {{data, data}, {0, 1}, 2, data, static_cast<std::uint64_t>(values.numel())};
}

TEST_F(NullMisuse, LaunchesCopiesAndWaitsAreCounted) {
  const at::Tensor values = torch::ones({8, 8}).to(cuda());
  const auto expect = [](const null_gpu::Counts& counts, std::array<std::int64_t, 3> expected) {
    EXPECT_EQ((std::array{counts.launches, counts.copies, counts.waits}), expected);
  };
  expect(counts_of([&] { values.t().view({8, 8}); }), {0, 0, 0});
  expect(counts_of([&] { values.relu().mm(values); }), {2, 0, 0});
  expect(counts_of([&] { detail::accelerator()->launch(cuda(), doubling_of(values)); }), {1, 0, 0});
  expect(counts_of([&] { values.to(cuda(1)); }), {0, 1, 0});
  // The doubling has not run.
  expect(counts_of([&] { EXPECT_EQ(values[1][1].item<float>(), 1); }), {0, 1, 1});
}

TEST_F(NullMisuse, AnEventWaitedOnBeforeItIsRecorded) {
  const auto wait = [](bool planted) {
    cudaEvent_t event = nullptr;
    cudaEventCreate(&event);
    if (!planted) {
      cudaEventRecord(event);
    }
    cudaStreamWaitEvent(c10::cuda::getStreamFromPool(), event);
    cudaEventRecord(event);
    cudaEventDestroy(event);
  };
  expect_caught(wait, {"waited on before it was recorded"});
}

TEST_F(NullMisuse, AKernelOfOursOnTheWrongDevice) {
  const at::Tensor values = torch::empty({8}, cuda(1));
  expect_caught(
      [&](bool planted) {
        detail::accelerator()->launch(cuda(planted ? 0 : 1), doubling_of(values));
      },
      {"kernel of detddp's", "cuda:0", "not its device's"});

  const auto without_guard = [&](bool planted) {
    const c10::Stream stream = side_stream(cuda(1));
    order_after(stream, current_stream(cuda(1)));
    const c10::cuda::CUDAGuard guard(planted ? cuda(0) : cuda(1));
    detail::launch_on_stream(doubling_of(values), c10::cuda::CUDAStream(stream));
    order_after(current_stream(cuda(1)), stream);
  };
  expect_caught(without_guard, {"cuda:1", "current device was 0"});
}

TEST_F(NullMisuse, MemoryFreedWhileAnotherStreamMayUseIt) {
  const auto use_and_free = [](bool ours, bool planted) {
    const at::Tensor values = torch::ones({8}, cuda());
    const c10::Stream side = side_stream(cuda());
    order_after(side, current_stream(cuda()));
    const c10::StreamGuard guard(side);
    if (ours) {
      detail::accelerator()->launch(cuda(), doubling_of(values));
    } else {
      values.sum();
    }
    if (!planted) {
      values.record_stream(side);
    }
  };
  for (const bool ours : {false, true}) {
    expect_caught(
        [&](bool planted) {
          use_and_free(ours, planted);
          c10::cuda::CUDACachingAllocator::emptyCache();
        },
        {"freed while another stream may still use it"});
  }
}

TEST_F(NullMisuse, AStreamThatDoesNotWaitForAnother) {
  for (const bool writes_first : {false, true}) {
    const auto race = [&](bool planted) {
      const at::Tensor values = torch::ones({8}, cuda());
      torch::cuda::synchronize(0);
      writes_first ? values.mul_(2) : values.sum();
      const c10::Stream side = side_stream(cuda());
      if (!planted) {
        order_after(side, current_stream(cuda()));
      }
      const c10::StreamGuard guard(side);
      writes_first ? values.sum() : values.mul_(2);
      torch::cuda::synchronize(0);
    };
    expect_caught(race, {"did not wait for another stream's", writes_first ? "write" : "read"});
  }
}

TEST_F(NullMisuse, ASendWithNoMatchingReceive) {
  if (!in_processes(2, {{"NULL_GPU_TIMEOUT", "3"}})) {
    return;
  }
  const Job job(on_null_gpus(2, 2));
  const at::Tensor values = torch::ones({8}, job.device());
  // Process 0 sends 32 bytes.
  const auto transfer = [&](std::size_t received) {
    detail::NcclTransport nccl(detail::accelerator()->nccl(),
                               detail::Runtime::of(job)->process_group(),
                               current_stream(job.device()), std::chrono::minutes(1));
    const std::span bytes(static_cast<std::byte*>(values.data_ptr()), values.nbytes());
    const auto exchange = [&] {
      nccl.exchange(job.process() == 0 ? detail::Transfers{{{1, bytes}}, {}}
                                       : detail::Transfers{{}, {{0, bytes.first(received)}}});
      nccl.synchronize();
    };
    const bool thrown = refused(exchange, {"NCCL"});
    barrier(job);
    const std::string misuses = null_gpu::probe().take_misuses();
    EXPECT_EQ(thrown, !misuses.empty());
    return misuses;
  };
  EXPECT_EQ(counts_of([&] { EXPECT_EQ(transfer(32), ""); }).groups, 1);
  EXPECT_EQ(transfer(0), job.process() == 0
                             ? "rank 0's send of 32 bytes to rank 1 has no matching receive\n"
                             : "");
  EXPECT_TRUE(mentions(transfer(16), {job.process() == 0 ? "met one of 16" : "met one of 32"}));
}

// Nothing takes the misuse, as in a trainer.
TEST(NullMisuseDeathTest, FailsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto misuse = [] {
    detail::accelerator()->launch(cuda(0), doubling_of(torch::empty({8}, cuda(1))));
    std::exit(0);
  };
  EXPECT_EXIT(misuse(), testing::ExitedWithCode(null_gpu::kMisuseStatus), "null GPU: .*device");
}

}  // namespace
}  // namespace detddp::test
