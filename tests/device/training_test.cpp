#include <c10/core/StreamGuard.h>

#include <set>

#include "device/foreach.h"
#include "device/gpu_test.h"
#include "device/streams.h"
#include "runtime/tf32.h"
#include "support/programs.h"
#include "support/stateful.h"

namespace detddp::test {
namespace {

using DeviceTraining = GpuTest;
using SimulatedTraining = GpuTest;

constexpr std::array kAllPolicies = {BatchNormPolicy::Average, BatchNormPolicy::Broadcast,
                                     BatchNormPolicy::Sync};

TEST_F(DeviceTraining, GivesOneDigestOnAnyGpusAndWorkers) {
  for (const BatchNormPolicy policy : kAllPolicies) {
    const std::string expected = train_noisy_net(Job(on_gpus(7, {0}).batchnorm(policy)), 0, 1);
    for (const Indices& devices : gpu_layouts()) {
      EXPECT_EQ(
          train_noisy_net(Job(on_gpus(7, devices).batchnorm(policy).bucket_bytes(2048)), 2, 1),
          expected)
          << devices.size();
    }
    EXPECT_NE(train_noisy_net(Job(on_gpus(7, {0}, 2).batchnorm(policy)), 0, 1), expected);
  }
}

TEST_F(DeviceTraining, GivesThatDigestInSeveralProcesses) {
  const std::int64_t gpus = std::min<std::int64_t>(available_gpus(), 5);
  const std::string expected =
      train_on_gpus(1, BatchNormPolicy::Average) + train_on_gpus(1, BatchNormPolicy::Sync) + "\n";
  // NCCL lets two processes share a GPU only if they seem to be on different hosts.
  const Arguments apart = {
      "sh", "-c", R"(export NCCL_HOSTID=$RANK NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo; exec "$@")",
      "sh"};
  const Arguments train = {program("device_tests"), "train", std::to_string(gpus)};
  const Outcome outcome =
      run(launched(2, gpus == 1 ? apart + train : train), {{"NCCL_DEBUG_FILE", "/dev/stderr"}});
  EXPECT_EQ(outcome.out, expected + expected) << outcome.err;
}

TEST_F(DeviceTraining, BothFormsGiveTheWholeBatchsGradientAlsoOnTheCallersOwnStream) {
  for (const Indices& devices : gpu_layouts()) {
    const Job job(on_gpus(5, devices));
    const c10::StreamGuard own(detail::side_stream(job.device()));
    DetDDP ddp(job, plain_net);
    DetDDP cloned(job, plain_net());
    nn::Sequential reference = plain_net();
    for (int step = 0; step < 2; ++step) {
      const auto [data, target] = random_examples(11);
      ddp.parameters().front().data().mul_(2);
      copy_state(*ddp.module(), *reference);
      copy_state(*ddp.module(), *cloned.module());
      for (const nn::Sequential& module : {reference, ddp.module(), cloned.module()}) {
        module.ptr()->zero_grad();
      }
      const at::Tensor inputs = data.clone().requires_grad_();
      nn::functional::cross_entropy(reference->forward(inputs), target).backward();
      const at::Tensor expected = std::exchange(inputs.mutable_grad(), {});

      ddp.forward_backward(scatter(job, data, target), kClassify);
      nn::functional::cross_entropy(cloned.forward(inputs), target.to(job.device())).backward();
      EXPECT_TRUE(same_gradients(*ddp.module(), *reference, 1e-5));
      EXPECT_TRUE(same_gradients(*cloned.module(), *reference, 1e-5));
      EXPECT_TRUE(close_to(inputs.grad(), expected, 1e-5));
    }
  }
}

TEST_F(DeviceTraining, OtherGpusFollowEveryKindOfWriteToASharedWeight) {
  const Job job(on_gpus(8, gpu_layouts().back()));
  DetDDP first(job, plain_net);
  DetDDP second(job, first.module(), plain_net);
  const at::Tensor bias = first.parameters().back();
  const auto batch = scatter(job, torch::zeros({8, 1}), torch::zeros({8}));
  const auto expect = [&](float value) {
    for (auto* ddp : {&first, &second}) {
      const Metrics metrics = ddp->evaluate(batch, [](auto& replica, const Example& /*shard*/) {
        replica.record("bias", replica->parameters().back().sum());
      });
      EXPECT_EQ(metrics.mean("bias"), kClasses * value);
    }
  };
  bias.data().fill_(1);
  expect(1);
  expect(1);
  bias.detach().mul_(2);
  expect(2);
  const at::Tensor threes = torch::full({kClasses}, 3.F).to(job.device());
  // Through a raw pointer.
  detail::copy_tensors(std::array{detail::TensorCopy{threes, bias}});
  expect(3);
  bias.set_data(threes + 1);
  expect(4);
}

TEST_F(DeviceTraining, GathersASecondModelAndAResumeOnOtherGpusKeepTheBits) {
  const ScratchFolder folder;
  const auto train = [&](const Indices& devices, std::uint64_t steps, const char* file) {
    const Job job(on_gpus(5, devices));
    DetDDP ddp(job, noisy_net, DetDDPOptions().gathers(true));
    DetDDP teacher(job, noisy_net, DetDDPOptions().gathers(true));
    teacher.eval();
    torch::optim::AdamW optimizer(ddp.parameters());
    Checkpoint checkpoint(job);
    checkpoint.add(ddp).add(teacher, "teacher").add(optimizer).resume(folder.path() / file);
    while (ddp.steps() < steps) {
      const auto [data, target] = random_examples(12);
      optimizer.zero_grad();
      ddp.forward_backward(scatter(job, data, target), [&](auto& replica, const Example& shard) {
        const at::Tensor keys = replica.gather(replica->forward(shard.data));
        return replica.local(teacher)->forward(shard.data).mm(keys.t()).logsumexp(1).mean();
      });
      ddp.step(optimizer);
    }
    checkpoint.save(folder.path() / file);
    return digest(*ddp.module(), optimizer) + digest(*teacher.module());
  };
  const std::string expected = train({0}, 4, "unbroken");
  EXPECT_NE(train(gpu_layouts().back(), 2, "broken"), expected);
  EXPECT_EQ(train(gpu_layouts()[gpu_layouts().size() / 2], 4, "broken"), expected);
}

TEST_F(DeviceTraining, StateRecomputeAndTheCheckOfCopiesGiveTheCpusValues) {
  const auto reference = train_stateful(Job(layout(5, 2))).module;
  std::set<std::string> digests;
  for (const Indices& devices : gpu_layouts()) {
    Notices notices;
    const auto [module, trials] = train_stateful(Job(notices.of(on_gpus(5, devices))));
    EXPECT_EQ(trials, 3);
    EXPECT_EQ(notices.text, "");
    EXPECT_TRUE(close_to(module->usage, reference->usage, 1e-4));
    EXPECT_TRUE(same_bits(module->low.cpu(), reference->low));
    EXPECT_TRUE(close_to(module->layer->weight, reference->layer->weight, 1e-4));
    digests.insert(digest(*module));
  }
  EXPECT_EQ(digests.size(), 1);
  EXPECT_FALSE(digests.contains(digest(*train_stateful(Job(on_gpus(5, {0}, 2))).module)));
}

TEST_F(DeviceTraining, CollectivesGiveTheCpusBits) {
  const auto results = [](const JobOptions& options) {
    const Job job(options);
    const std::vector<at::Tensor> values = torch::randn({7, 3000}, job.device()).unbind();
    return digest({sum(job, values), mean(job, values), all_gather(job, values)[5],
                   broadcast(job, values[1], 3)});
  };
  for (const Indices& devices : gpu_layouts()) {
    EXPECT_EQ(results(on_gpus(7, devices)), results(layout(7, 2)));
  }
}

TEST_F(DeviceTraining, SetsTf32AndItsEndRestoresIt) {
  const at::Context& context = at::globalContext();
  const auto workspace = detail::variable("CUBLAS_WORKSPACE_CONFIG");
  {
    const Job job(on_gpus(2, {0}));
    EXPECT_FALSE(context.allowTF32CuDNN());
    EXPECT_EQ(detail::variable("CUBLAS_WORKSPACE_CONFIG"), workspace);
  }
  EXPECT_TRUE(context.allowTF32CuDNN());
  const Job job(on_gpus(2, {0}).tf32(true));
  EXPECT_TRUE(context.allowTF32CuBLAS());
}

TEST_F(DeviceTraining, SetsTf32AfterTheUserChoseItThroughTheNewerInterface) {
  using Op = at::Float32Op;
  using Precision = at::Float32Precision;
  at::Context& context = at::globalContext();
  const auto precisions = [&] {
    std::vector<Precision> all;
    for (const Op op : {Op::MATMUL, Op::CONV, Op::RNN}) {
      all.push_back(context.float32Precision(at::Float32Backend::CUDA, op));
    }
    return all;
  };
  const detail::Tf32Guard restores_the_defaults(false);
  context.setFloat32Precision(at::Float32Backend::CUDA, Op::ALL, Precision::TF32);
  context.setAllowTF32CuDNN(true);
  context.setFloat32Precision(at::Float32Backend::CUDA, Op::MATMUL, Precision::TF32);
  context.setFloat32Precision(at::Float32Backend::CUDA, Op::RNN, Precision::IEEE);
  ASSERT_TRUE(refused<c10::Error>([&] { context.allowTF32CuBLAS(); }, {"legacy"}));
  const std::vector<Precision> chosen = precisions();
  for (const bool on : {false, true}) {
    {
      const Job job(on_gpus(2, {0}).tf32(on));
      EXPECT_EQ(precisions(), std::vector(3, on ? Precision::TF32 : Precision::IEEE));
      EXPECT_EQ(context.allowTF32CuBLAS(), on);
      EXPECT_EQ(context.allowTF32CuDNN(), on);
    }
    EXPECT_EQ(precisions(), chosen);
  }
  context.setFloat32Precision(at::Float32Backend::CUDA, Op::ALL, Precision::NONE);
}

TEST_F(DeviceTraining, ItsEndRestoresEachPrecisionOfProducts) {
  at::Context& context = at::globalContext();
  for (const char* name : {"medium", "high", "highest"}) {
    context.setFloat32MatmulPrecision(name);
    const at::Float32MatmulPrecision chosen = context.float32MatmulPrecision();
    {
      const Job job(on_gpus(2, {0}));
      EXPECT_EQ(context.float32MatmulPrecision(), at::Float32MatmulPrecision::HIGHEST);
    }
    EXPECT_EQ(context.float32MatmulPrecision(), chosen);
  }
}

// It runs the CPU's operators, so whatever differed would be a fault of the GPU path.
TEST_F(SimulatedTraining, GivesTheCpusDigest) {
  for (const BatchNormPolicy policy : kAllPolicies) {
    const std::string expected = train_noisy_net(Job(layout(7, 2).batchnorm(policy)), 1, 1);
    EXPECT_EQ(train_noisy_net(Job(on_gpus(7, {0, 1, 2}).batchnorm(policy)), 1, 1), expected);
  }
}

TEST_F(SimulatedTraining, TheHostReadsTheLossAndMetricsOnlyWhenAsked) {
  const auto train = [](const JobOptions& options, std::int64_t reads_of_each) {
    const Job job(options);
    DetDDP ddp(job, noisy_net);
    torch::optim::Adam optimizer(ddp.parameters());
    const auto [data, target] = random_examples(21);
    const auto step = [&, batch = scatter(job, data, target)] {
      return ddp.forward_backward(batch, [](auto& replica, const Example& shard) {
        replica.record("inputs", shard.data.sum());
        return kClassify(replica, shard);
      });
    };
    auto& reads = Simulator::instance().host_reads;
    reads = 0;
    std::vector<at::Tensor> losses;
    for (int count = 0; count < 4; ++count) {
      losses.push_back(step());
      ddp.step(optimizer);
    }
    losses.push_back(ddp.accumulate([&] { step(), step(); }));
    EXPECT_EQ(reads, 0);

    // As a loop may use them.
    at::Tensor sum = torch::zeros({}, at::kDouble);
    sum += losses[0];
    losses[1].data().mul_(2);
    EXPECT_EQ(reads, 2 * reads_of_each);
    const std::string result = digest({sum, torch::stack(losses), ddp.metrics().sum("inputs")});
    EXPECT_EQ(reads, 8 * reads_of_each);
    at::Tensor loaded;
    std::stringstream file;
    torch::save(step(), file);
    torch::load(loaded, file);
    return result + detail::concat(losses[2], losses[3].item<double>(), loaded,
                                   *step().template const_data_ptr<double>());
  };
  for (const BatchNormPolicy policy : kAllPolicies) {
    EXPECT_EQ(train(on_gpus(7, {0, 1, 2}).batchnorm(policy), 1),
              train(layout(7, 2).batchnorm(policy), 0));
  }
}

TEST_F(SimulatedTraining, WrongGpusAndModulesAreRefused) {
  EXPECT_TRUE(refused([] { Job(on_gpus(2, {0, 12})); }, {"GPU 12", "from 0 to 8"}));
  EXPECT_TRUE(refused([] { Job(on_gpus(2, {1, 1})); }, {"GPU 1 twice"}));
  EXPECT_TRUE(
      refused([] { Job(on_gpus(2, {0, Simulator::kOddDevice})); }, {"odd simulator", "one model"}));
  EXPECT_TRUE(mentions(run(launched(2, {program("device_tests"), "train", "1"})).err,
                       {"would share 1 GPUs", "NCCL_HOSTID"}));

  const Job job(on_gpus(2, {0, 1, 2}));
  EXPECT_EQ(job.devices(), (std::vector{gpu(0), gpu(1)}));
  EXPECT_TRUE(refused([&] { DetDDP(job, std::make_shared<Custom>(plain_net(), nullptr)); },
                      {"each GPU needs a copy"}));
  DetDDP ddp(job, plain_net);
  const auto [data, target] = random_examples(4);
  const auto batch = scatter(job, data, target);
  EXPECT_TRUE(refused(
      [&] {
        ddp.evaluate(batch,
                     [](auto&, auto&) { at::globalContext().alertNotDeterministic("put_"); });
      },
      {"put_ has no deterministic kernel", ".cpu()"}));
  ddp.module()->to(at::kCPU);
  EXPECT_TRUE(refused([&] { ddp.forward_backward(batch, kClassify); }, {"was moved to cpu"}));
}

}  // namespace
}  // namespace detddp::test
