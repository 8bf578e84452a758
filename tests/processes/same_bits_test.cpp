#include <set>

#include "processes/by_hand.h"
#include "processes/torchrun.h"
#include "support/checks.h"

namespace detddp::test {
namespace {

constexpr std::array kPolicies = {"average", "broadcast", "sync"};

std::string alone(const Arguments& arguments) {
  const Outcome outcome = run(worker(arguments));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return outcome.out;
}

testing::AssertionResult all_print(const Outcome& outcome, int processes, const std::string& line) {
  std::string expected;
  for (int process = 0; process < processes; ++process) {
    expected += line;
  }
  if (outcome.status == 0 && outcome.out == expected) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "expected " << line << "but got " << outcome.out << outcome.err;
}

TEST(Processes, SevenReplicasGiveOneDigestOnAnyProcessesAndThreads) {
  std::set<std::string> digests;
  for (const char* policy : kPolicies) {
    const std::string expected = alone({"train", policy});
    digests.insert(expected);
    for (const int processes : {1, 2, 3, 7}) {
      for (const char* threads : {"1", "2"}) {
        const Variables layout = {{"DETDDP_THREADS", threads},
                                  {"DETDDP_BUCKET_KB", threads},
                                  {"OMP_NUM_THREADS", threads}};
        EXPECT_TRUE(all_print(run(launched(processes, worker({"train", policy})), layout),
                              processes, expected))
            << policy << " on " << processes << " x " << threads;
      }
    }
  }
  EXPECT_EQ(digests.size(), kPolicies.size());
}

TEST(Processes, CollectivesAndTheDropInFormMatchTheirReferences) {
  for (const int processes : {2, 3}) {
    EXPECT_TRUE(all_print(run(launched(processes, worker({"collectives"}))), processes, "right\n"));
    EXPECT_TRUE(all_print(run(launched(processes, worker({"drop-in"}))), processes, "right\n"));
  }
}

TEST(Processes, SparseGradientsSecondModelsAndCaughtFailuresKeepTheBits) {
  const std::string expected = alone({"irregular"});
  for (const int processes : {2, 4}) {
    EXPECT_TRUE(all_print(run(launched(processes, worker({"irregular"}))), processes, expected));
  }
}

TEST(Processes, GathersKeepTheBits) {
  EXPECT_TRUE(all_print(run(launched(3, worker({"gathers"}))), 3, alone({"gathers"})));
}

TEST(Processes, AGanAndAContrastiveLossKeepTheBitsWithTheGlobalView) {
  const std::string expected = alone({"global-view", "1"});
  for (const int processes : {2, 3}) {
    const Outcome outcome = run(launched(processes, worker({"global-view", "1"})));
    EXPECT_TRUE(all_print(outcome, processes, expected));
    EXPECT_EQ(outcome.err, "");
  }
  EXPECT_NE(alone({"global-view", "2"}), expected);
}

TEST(Processes, ASkippedBatchAndRandomShardsKeepTheBits) {
  EXPECT_TRUE(all_print(run(launched(3, worker({"bad-sample"}))), 3, alone({"bad-sample"})));
}

TEST(Processes, TheStockLoaderMayDrawUnevenlyAndItsDropLastIsReported) {
  const Outcome kept = run(launched(2, worker({"stock", "keep"})));
  EXPECT_TRUE(all_print(kept, 2, "6 steps\n"));
  EXPECT_TRUE(mentions(kept.err, {"the same in every process", "global_view"}));
  EXPECT_FALSE(mentions(kept.err, {"drop_last"}));
  EXPECT_TRUE(
      mentions(run(launched(2, worker({"stock", "drop_last"}))).err, {"drop_last", "Tail::Drop"}));
}

TEST(Processes, OpenMpsVariablesKeepTheBitsOrAreRefused) {
  const std::string expected = alone({"one-core", "2"});
  EXPECT_NE(alone({"one-core", "1"}), expected);
  const Arguments command = worker({"one-core", "2"});
  EXPECT_TRUE(all_print(run(command, {{"OMP_DYNAMIC", "true"}}), 1, expected));
  EXPECT_TRUE(all_print(run(command, {{"OMP_THREAD_LIMIT", "2"}}), 1, expected));
  EXPECT_TRUE(mentions(run(command, {{"OMP_THREAD_LIMIT", "1"}}).err,
                       {"intra_op_threads is 2", "OMP_THREAD_LIMIT=1", "unset"}));
  EXPECT_TRUE(mentions(run(command, {{"OMP_MAX_ACTIVE_LEVELS", "0"}}).err,
                       {"OMP_MAX_ACTIVE_LEVELS=0", "unset"}));
}

TEST(Launchers, TorchSlurmAndMpiVariablesAllWork) {
  const std::string expected = alone({"train", "average"});
  for (const auto& [rank, size] : {std::pair{"RANK", "WORLD_SIZE"},
                                   {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
                                   {"PMI_RANK", "PMI_SIZE"},
                                   {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}}) {
    const auto rename = [&](int process, Variables& variables) {
      variables.erase("RANK");
      variables.erase("WORLD_SIZE");
      variables.insert({{rank, std::to_string(process)}, {size, "2"}});
      variables["MASTER_ADDR"] = "localhost";
    };
    for (const Outcome& outcome : run_by_hand(2, {"train", "average"}, rename)) {
      EXPECT_TRUE(all_print(outcome, 1, expected)) << rank;
    }
    // Two processes that had not met would print the same, but could not notice this.
    const auto differ = [&](int process, Variables& variables) {
      rename(process, variables);
      variables["DETDDP_BUCKET_KB"] = std::to_string(process + 1);
    };
    EXPECT_TRUE(mentions(run_by_hand(2, {"train", "average"}, differ)[0].err, {"bucket bytes"}))
        << rank;
  }
  EXPECT_TRUE(
      all_print(run(worker({"train", "average"}), {{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}}),
                1, expected));
}

TEST(Launchers, AStoreOrBackendOfTheUsersOwnWorks) {
  const std::string expected = alone({"train", "average"});
  for (const char* scenario : {"own-store", "own-backend"}) {
    const ScratchFolder folder;
    const Arguments command = worker({scenario, folder.path() / "store"});
    Process first(command, {{"ME", "0"}, {"GLOO_SOCKET_IFNAME", "lo"}});
    Process second(command, {{"ME", "1"}, {"GLOO_SOCKET_IFNAME", "lo"}});
    EXPECT_TRUE(all_print(first.finish(), 1, expected));
    EXPECT_TRUE(all_print(second.finish(), 1, expected));
  }
}

TEST(SlowTorchrun, GivesTheOneProcessDigestAlsoAfterARestart) {
  if (!has_torchrun()) {
    GTEST_SKIP() << kTorchrunNeeds;
  }
  for (const char* policy : kPolicies) {
    const std::string expected = alone({"train", policy});
    for (const int processes : {1, 2, 3, 7}) {
      for (const char* threads : {"1", "2"}) {
        EXPECT_TRUE(all_print(
            run(torchrun(processes, 0) + worker({"train", policy}), {{"DETDDP_THREADS", threads}}),
            processes, expected));
      }
    }
  }
  const Outcome restarted = run(torchrun(3, 1) + worker({"restart", "sync"}));
  EXPECT_TRUE(all_print(restarted, 3, alone({"train", "sync"})));
  EXPECT_TRUE(mentions(restarted.err, {"exitcode"}));
}

}  // namespace
}  // namespace detddp::test
