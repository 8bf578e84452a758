#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <future>

#include "support/checks.h"
#include "support/models.h"
#include "support/programs.h"
#include "support/serial_tree.h"

namespace detddp::test {
namespace {

TEST(Job, OfSeveralProcessesSurvivesAWriteToAClosedPipe) {
  if (in_processes(2)) {
    const Job job(layout(2, 1));
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    close(ends[0]);
    EXPECT_EQ(write(ends[1], "x", 1), -1);
    close(ends[1]);
  }
}

TEST(Job, InitialWeightsFollowFromTheSeed) {
  const auto weights = [](std::uint64_t seed) {
    const Job job(layout(3, 1, seed));
    return digest(*plain_net());
  };
  EXPECT_EQ(weights(1), weights(1));
  EXPECT_NE(weights(1), weights(2));
}

TEST(Job, SetsLibTorchUpAndItsEndRestoresIt) {
  at::set_num_threads(2);
  {
    const Job job(layout(3, 1));
    EXPECT_TRUE(at::globalContext().deterministicAlgorithms());
    EXPECT_EQ(at::get_num_threads(), 1);
  }
  EXPECT_FALSE(at::globalContext().deterministicAlgorithms());
  EXPECT_EQ(at::get_num_threads(), 2);
  EXPECT_THROW(current_generator(), Error);
}

TEST(Job, EveryReplicaThreadHasTheRecipesIntraOpThreads) {
  for (const std::int64_t threads : {1, 3}) {
    const Job job(layout(4, 4).intra_op_threads(threads));
    DetDDP ddp(job, plain_net);
    const auto [data, target] = random_examples(4);
    const Metrics metrics = ddp.evaluate(
        scatter(job, data, target),
        [](auto& replica, auto& /*shard*/) { replica.record("threads", at::get_num_threads()); });
    EXPECT_EQ(metrics.mean("threads"), threads);
    at::set_num_threads(2);
    EXPECT_TRUE(refused([&] { ddp.forward(data); }, {"intra_op_threads"}));
  }
}

TEST(Job, UseOfTheGlobalGeneratorIsReportedOnce) {
  std::vector<std::string> notices;
  const Job job(
      layout(3, 1).on_notice([&](const std::string& notice) { notices.push_back(notice); }));
  train_noisy_net(job, 2, 1);
  EXPECT_TRUE(notices.empty());
  for (int repeat = 0; repeat < 2; ++repeat) {
    std::async(std::launch::async, [] { return torch::randn({2}); }).get();
    torch::manual_seed(100 + repeat);
    barrier(job);
  }
  ASSERT_EQ(notices.size(), 2);
  EXPECT_TRUE(mentions(notices[0], {"normal_", "global generator", "RandomScope"}));
  EXPECT_TRUE(mentions(notices[1], {"manual_seed", "JobOptions"}));
}

TEST(Job, AModelBuiltBeforeItIsReported) {
  const nn::Sequential early = plain_net();
  std::string notice;
  const Job job(layout(3, 1).on_notice([&](const std::string& text) { notice = text; }));
  const DetDDP ddp(job, early);
  EXPECT_TRUE(mentions(notice, {"built before the Job"}));
}

TEST(Job, AModelDoesNotKeepWhatItsFactoryCaptured) {
  const Job job(layout(3, 2));
  const auto pretrained = std::make_shared<int>();
  const DetDDP ddp(job, [pretrained] { return plain_net(); });
  EXPECT_EQ(pretrained.use_count(), 1);
}

TEST(Job, NamedStreamsAreApartFromEachOtherAndTheMainOne) {
  const Job job(layout(3, 1));
  EXPECT_EQ(job.generator("a")(), job.generator("a")());
  EXPECT_NE(job.generator("a")(), job.generator("b")());
  EXPECT_NE(job.generator("a")(), job.generator("a", 1)());
  EXPECT_NE(job.generator("main")(), current_generator()());
}

TEST(Job, BadOptionsAndMisuseAreRefused) {
  EXPECT_TRUE(refused([] { Job(layout(0, 1)); }, {"replicas", "between 1 and"}));
  EXPECT_TRUE(refused([] { Job(layout(2, 0)); }, {"threads"}));
  EXPECT_TRUE(refused([] { Job(layout(2, 1).bucket_bytes(0)); }, {"bucket_bytes"}));
  EXPECT_TRUE(
      refused([] { Job(layout(2, 1).device(torch::kXPU)); }, {"xpu", "was built for the CPU"}));
  EXPECT_TRUE(refused([] { Job(layout(2, 1).tf32(true)); }, {"for GPUs"}));
  if (available_gpus() == 0) {
    EXPECT_TRUE(
        refused([] { Job(layout(2, 1).device(torch::kCUDA)); }, {"cuda was asked for, but"}));
  }
  EXPECT_TRUE(refused([] { Job(layout(2, 1).rendezvous(Rendezvous{})); }, {"no store"}));
  struct Nccl : c10d::Backend {
    Nccl() : Backend(0, 1) {}
    const std::string getBackendName() const override { return "nccl"; }
  };
  JobOptions with_backend = layout(2, 1).backend(c10::make_intrusive<Nccl>());
  EXPECT_TRUE(refused([&] { Job{with_backend}; }, {"\"nccl\"", "must be Gloo"}));
  EXPECT_TRUE(refused(
      [&] { Job{with_backend.rendezvous(Rendezvous{c10::make_intrusive<c10d::HashStore>()})}; },
      {"both a backend and a rendezvous"}));
  EXPECT_TRUE(
      refused([] { Job(layout(2000, 1).batchnorm(BatchNormPolicy::Sync)); }, {"more processes"}));

  auto job = std::make_unique<Job>(layout(2, 2));
  EXPECT_TRUE(refused([] { Job(layout(2, 1)); }, {"already has one"}));
  DetDDP ddp(*job, plain_net);
  const auto call = [&] { ddp.forward(torch::ones({2, kFeatures})); };
  EXPECT_TRUE(refused([&] { std::async(std::launch::async, call).get(); }, {"another thread"}));
  job.reset();
  EXPECT_TRUE(refused(call, {"has ended"}));
}

TEST(Job, ACallAfterAStopThatWasSwallowedNamesTheStop) {
  setenv("DETDDP_STOP_AFTER", "0", 1);
  const Job job(layout(3, 2));
  unsetenv("DETDDP_STOP_AFTER");
  DetDDP ddp(job, plain_net);
  const auto call = [&] { ddp.forward(torch::ones({3, kFeatures})); };
  EXPECT_THROW(call(), StopRequested);
  EXPECT_TRUE(refused(call, {"DETDDP_STOP_AFTER", "catch StopRequested"}));
}

TEST(Collectives, SumAndMeanFollowTheTreeAndLeaveTheirInputs) {
  const Job job(layout(5, 2));
  std::vector<at::Tensor> values = torch::randn({5, 300}).to(torch::kBFloat16).unbind();
  values[1] = at::Tensor();
  const std::string before = digest(values);
  EXPECT_TRUE(same_bits(sum(job, values), serial_tree(values).to(torch::kBFloat16)));
  EXPECT_TRUE(same_bits(mean(job, values), (serial_tree(values) / 4).to(torch::kBFloat16)));
  EXPECT_EQ(digest(values), before);
  EXPECT_TRUE(
      same_bits(sum(job, std::vector(5, torch::tensor({true, false}))), torch::tensor({5, 0})));
  EXPECT_FALSE(sum(job, std::vector<at::Tensor>(5)).defined());
}

TEST(Collectives, BadArgumentsAreRefused) {
  const Job job(layout(2, 1));
  const at::Tensor one = torch::ones({2});
  EXPECT_TRUE(refused([&] { sum(job, {one}); }, {"1 tensors for its 2 replicas"}));
  EXPECT_TRUE(refused([&] { sum(job, {one, torch::ones({3})}); }, {"rank 1", "[3]"}));
  EXPECT_TRUE(refused([&] { all_gather(job, {one, one.to_sparse()}); }, {"dense"}));
  EXPECT_TRUE(refused([&] { mean(job, {one.to(torch::kInt), {}}); }, {"floating-point"}));
  EXPECT_TRUE(refused([&] { broadcast(job, one, 2); }, {"rank"}));
}

}  // namespace
}  // namespace detddp::test
