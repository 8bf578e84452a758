// Where detddp must agree with CUDA LibTorch and the libraries under it.

#include <ATen/SDPBackend.h>

#include "null_gpu/null_test.h"
#include "support/error.h"
#include "support/variables.h"
#include "trace/environment.h"

namespace detddp::test {
namespace {

using NullLibraries = NullTest;
using detail::concat;

TEST_F(NullLibraries, ProductsRunInDeterministicModeWithoutTheWorkspaceVariable) {
  const detail::ScopedVariable empty("CUBLAS_WORKSPACE_CONFIG", "");
  unsetenv("CUBLAS_WORKSPACE_CONFIG");
  const Job job(on_null_gpus(1, 1));
  const at::Tensor values = torch::ones({8, 8}, job.device());
  EXPECT_EQ(counts_of([&] { values.mm(values); }).launches, 1);
  EXPECT_FALSE(detail::variable("CUBLAS_WORKSPACE_CONFIG"));
}

TEST_F(NullLibraries, VersionsAreThoseThatAreLoaded) {
  std::string record;
  for (const auto& [name, value] : detail::environment_fields(Level::Standard, cuda())) {
    record += concat(name, " ", value, "\n");
  }
  EXPECT_TRUE(mentions(
      record,
      {concat("CUDA ", null_gpu::kRuntimeVersion), concat("CUDA driver ", null_gpu::kDriverVersion),
       concat("cuBLAS ", null_gpu::kCublasVersion), concat("cuDNN ", null_gpu::kCudnnVersion)}));
}

TEST_F(NullLibraries, ProcessesThatDifferInAKernelVariableAreRefused) {
  if (!in_processes(2)) {
    return;
  }
  for (const char* name :
       {"CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE", "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
        "TORCH_BLAS_PREFER_CUBLASLT", "DISABLE_ADDMM_CUDA_LT", "TORCH_CUDNN_V8_API_DISABLED",
        "TORCH_CUDNN_USE_HEURISTIC_MODE_B", "CUDNN_ERRATA_JSON_FILE", "NVIDIA_TF32_OVERRIDE",
        "CUDNN_CONV_WSCAP_DBG"}) {
    const detail::ScopedVariable differs(name, std::getenv("RANK"));
    EXPECT_TRUE(refused([] { Job(on_null_gpus(2, 2)); },
                        {concat("process 1 has ", name, " = 1"), "the same variables"}));
  }
}

TEST_F(NullLibraries, AResumeReportsAChangedKernelVariable) {
  const ScratchFolder folder;
  std::string notices;
  const Job job(on_null_gpus(1, 1).on_notice([&](const std::string& text) { notices += text; }));
  Checkpoint checkpoint(job);
  checkpoint.save(folder.path() / "run");
  checkpoint.load(folder.path() / "run");
  EXPECT_EQ(notices, "");
  const detail::ScopedVariable changed("NVIDIA_TF32_OVERRIDE", "1");
  checkpoint.load(folder.path() / "run");
  EXPECT_TRUE(mentions(notices, {"NVIDIA_TF32_OVERRIDE was", "and is 1"}));
}

TEST_F(NullLibraries, TunableOpIsRefused) {
  const Arguments train = {program("train_text"), "--steps", "0", "--sample", "0"};
  EXPECT_EQ(run(train, {{"PYTORCH_TUNABLEOP_ENABLED", "0"}}).status, 0);
  EXPECT_TRUE(mentions(run(train, {{"PYTORCH_TUNABLEOP_ENABLED", "1"}}).err,
                       {"by timing", "unset PYTORCH_TUNABLEOP_ENABLED"}));
}

TEST_F(NullLibraries, AnAllocationThatFailsUnseenIsReported) {
  std::string notices;
  const Job job(on_null_gpus(2, 2).on_notice([&](const std::string& text) { notices += text; }));
  DetDDP ddp(job, plain_net);
  torch::optim::SGD optimizer(ddp.parameters(), 0.1);
  const auto [data, target] = random_examples(4);
  // As LibTorch tries cuDNN's plans, on the second GPU.
  const auto step = [&, batch = scatter(job, data, target)](std::int64_t workspace) {
    ddp.forward_backward(batch, [&](auto& replica, const Example& shard) {
      try {
        torch::empty({replica.rank() * workspace}, at::device(replica.device()).dtype(at::kByte));
      } catch (const c10::OutOfMemoryError&) {
        EXPECT_EQ(replica.device(), cuda(1));
      }
      return kClassify(replica, shard);
    });
    ddp.step(optimizer);
  };
  step(1024);
  EXPECT_EQ(notices, "");
  step(std::int64_t{1} << 40);
  EXPECT_TRUE(mentions(notices, {"ran out of memory", "cuDNN", "smaller batch"}));
}

// They are computed on the CPU and copied, so their values are real here.
TEST_F(NullLibraries, RandomOperatorsWithoutAKernelOfOursGiveTheCpusValues) {
  const auto draw = [](c10::Device device, std::uint64_t seed) {
    const RandomScope scope(StreamKey{seed});
    const at::Tensor rates = torch::full({50}, 4.0).to(device);
    return digest({torch::poisson(rates), torch::empty_like(rates).cauchy_(),
                   torch::randperm(50, at::device(device).dtype(at::kLong)),
                   rates.multinomial(9, true),
                   torch::rrelu(torch::full({50}, -1.0).to(device), 0.1, 0.3, true)});
  };
  EXPECT_EQ(draw(cuda(1), 1), draw(c10::kCPU, 1));
  EXPECT_NE(draw(cuda(1), 2), draw(c10::kCPU, 1));
}

TEST_F(NullLibraries, AttentionTakesOneDrawWithDropoutAndNoneWithoutOnEveryBackEnd) {
  const Job job(on_null_gpus(1, 1));
  at::Context& context = at::globalContext();
  const at::Generator global = context.defaultGenerator(job.device());
  const at::Tensor state = global.get_state();
  const at::Tensor dense = torch::ones({2, 2, 16, 64}, at::device(job.device()).dtype(at::kHalf));
  const auto draws_of = [](const at::Tensor& values, double dropout) {
    const RandomScope scope(StreamKey{});
    const at::Tensor output = at::scaled_dot_product_attention(values, values, values, {}, dropout);
    if (output.requires_grad()) {
      output.sum().backward();
    }
    return current_generator().draws();
  };
  // The last stays on.
  for (const auto back_end : {at::SDPBackend::flash_attention, at::SDPBackend::efficient_attention,
                              at::SDPBackend::math}) {
    context.setSDPUseFlash(back_end == at::SDPBackend::flash_attention);
    context.setSDPUseMemEfficient(back_end == at::SDPBackend::efficient_attention);
    context.setSDPUseMath(back_end == at::SDPBackend::math);
    EXPECT_EQ(draws_of(dense.clone().requires_grad_(), 0.5), 1) << static_cast<int>(back_end);
    EXPECT_EQ(draws_of(dense.clone().requires_grad_(), 0), 0) << static_cast<int>(back_end);
  }
  context.setSDPUseFlash(true);
  context.setSDPUseMemEfficient(true);

  const at::Tensor rows = dense[0].transpose(0, 1);
  const at::Tensor nested =
      at::_nested_tensor_from_tensor_list({rows, rows.slice(0, 3)}).transpose(1, 2);
  EXPECT_EQ(draws_of(nested, 0), 0);
  EXPECT_EQ(draws_of(nested, 0.5), 1);
  EXPECT_TRUE(same_bits(global.get_state(), state));
}

}  // namespace
}  // namespace detddp::test
