#include <csignal>

#include "processes/by_hand.h"
#include "support/checks.h"

namespace detddp::test {
namespace {

testing::AssertionResult fails_with(const Outcome& outcome, Words words) {
  if (outcome.status != 1) {
    return testing::AssertionFailure() << "status " << outcome.status << ": " << outcome.err;
  }
  return mentions(outcome.err, words);
}

// The default timeout is longer than a test waits, so passing shows that none ran out.
void expect_others_fail(const std::string& fault, int faulty, Words words,
                        const Variables& extra = {}) {
  std::list<Process> processes =
      start_by_hand(3, {"fault", fault}, [&](int /*process*/, Variables& variables) {
        variables["FAULTY_PROCESS"] = std::to_string(faulty);
        variables.insert(extra.begin(), extra.end());
      });
  for (int index = 0; Process& process : processes) {
    if (index++ != faulty) {
      EXPECT_TRUE(fails_with(process.finish(), words)) << fault;
    }
  }
}

void expect_all_fail(int processes, const Arguments& arguments, const Adjust& adjust, Words words) {
  for (const Outcome& outcome : run_by_hand(processes, arguments, adjust)) {
    EXPECT_TRUE(fails_with(outcome, words));
  }
}

void process_2_is_faulty(int /*process*/, Variables& variables) {
  variables["FAULTY_PROCESS"] = "2";
}

TEST(StartUpFaults, AMismatchIsAnErrorEverywhereThatNamesTheField) {
  expect_all_fail(3, {"fault", "seed"}, process_2_is_faulty,
                  {"process 2 has seed = 2", "process 0 has seed = 1"});
  expect_all_fail(3, {"fault", "replicas"}, process_2_is_faulty, {"replicas = 5"});
  expect_all_fail(3, {"fault", "size"}, process_2_is_faulty, {"data set size = 99"});
  expect_all_fail(3, {"fault", "model"}, process_2_is_faulty, {"\"0.weight\" = Float [40, 6]"});
  expect_all_fail(2, {"train", "average"},
                  [](int process, Variables& variables) {
                    variables["ATEN_CPU_CAPABILITY"] = process == 0 ? "default" : "avx2";
                  },
                  {"vector level", "one kind of machine"});
  expect_all_fail(2, {"train", "average"},
                  [](int process, Variables& variables) {
                    variables["MKL_CBWR"] = process == 0 ? "AUTO" : "COMPATIBLE";
                  },
                  {"MKL_CBWR"});
}

TEST(StartUpFaults, BadVariablesAreNamed) {
  const auto with = [](const Variables& variables) {
    return run(worker({"train", "average"}), variables);
  };
  EXPECT_TRUE(fails_with(with({{"RANK", "0"}}), {"RANK is set", "WORLD_SIZE is not"}));
  EXPECT_TRUE(fails_with(with({{"WORLD_SIZE", "2"}}), {"WORLD_SIZE is set", "RANK is not"}));
  EXPECT_TRUE(fails_with(with({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), {"RANK", "from 0 to 1"}));
  EXPECT_TRUE(fails_with(with({{"RANK", "0"}, {"WORLD_SIZE", "2x"}}), {"WORLD_SIZE is \"2x\""}));
  EXPECT_TRUE(fails_with(with({{"RANK", "0"}, {"WORLD_SIZE", "2"}}), {"MASTER_ADDR is not set"}));
  EXPECT_TRUE(fails_with(with({{"RANK", "0"},
                               {"WORLD_SIZE", "2"},
                               {"MASTER_ADDR", "127.0.0.1"},
                               {"MASTER_PORT", "70000"}}),
                         {"MASTER_PORT"}));
  EXPECT_TRUE(fails_with(with({{"LOCAL_RANK", "1"}}), {"LOCAL_RANK is set"}));
  EXPECT_TRUE(fails_with(with({{"DETDDP_TIMEOUT", "soon"}}), {"DETDDP_TIMEOUT"}));

  const BusyPort port;
  Variables variables = {{"RANK", "0"},
                         {"WORLD_SIZE", "2"},
                         {"MASTER_ADDR", "127.0.0.1"},
                         {"MASTER_PORT", port.number()}};
  EXPECT_TRUE(fails_with(with(variables), {port.number(), "in use", "MASTER_PORT"}));
  variables["MASTER_PORT"] = BusyPort().number();
  variables["GLOO_SOCKET_IFNAME"] = "nowhere0";
  EXPECT_TRUE(fails_with(with(variables), {"GLOO_SOCKET_IFNAME", "nowhere0"}));
}

TEST(StartUpFaults, AWrongSetOfProcessesIsNamed) {
  const Arguments train = {"train", "average"};
  expect_all_fail(8, train, process_2_is_faulty, {"8 processes", "7 replicas"});
  expect_all_fail(2, train,
                  [](int process, Variables& v) { v["WORLD_SIZE"] = std::to_string(2 + process); },
                  {"same WORLD_SIZE"});
  expect_all_fail(
      3, train, [](int process, Variables& v) { v["RANK"] = std::to_string(std::min(process, 1)); },
      {"two processes have RANK 1"});
  expect_all_fail(1, train,
                  [](int /*process*/, Variables& v) {
                    v["WORLD_SIZE"] = "2";
                    v["DETDDP_TIMEOUT"] = "1";
                  },
                  {"process 1 did not arrive"});
  expect_all_fail(1, train,
                  [](int /*process*/, Variables& v) {
                    v["RANK"] = "1";
                    v["WORLD_SIZE"] = "2";
                    v["DETDDP_TIMEOUT"] = "1";
                  },
                  {"cannot reach", "process 0 has started"});
}

TEST(StartUpFaults, TooFewDescriptorsAreAnErrorAndTheNumberItAsksForIsEnough) {
  const auto with_limit = [](const std::string& limit) {
    return run(launched(4, Arguments{"sh", "-c", "ulimit -n " + limit + "; exec \"$@\"", "sh"} +
                               worker({"train", "average"})));
  };
  const std::string said = with_limit("12").err;
  ASSERT_TRUE(mentions(said, {"file descriptors", "limit is 12", "ulimit -n"}));
  EXPECT_EQ(with_limit(std::to_string(std::stoi(said.substr(said.find("needs ") + 6)))).status, 0);
}

// A frozen process's port accepts connections, and never answers.
TEST(StartUpFaults, AFrozenStoreIsAnErrorAfterTheTimeout) {
  const BusyPort frozen;
  expect_all_fail(1, {"train", "average"},
                  [&](int /*process*/, Variables& v) {
                    v["RANK"] = "1";
                    v["WORLD_SIZE"] = "2";
                    v["MASTER_PORT"] = frozen.number();
                    v["DETDDP_TIMEOUT"] = "1";
                  },
                  {"cannot reach", "does not answer"});
}

TEST(RunningFaults, AProcessThatDiesThrowsOrLeavesIsNamedAtOnce) {
  expect_others_fail("die", 0, {"process 0 died"});
  expect_others_fail("die", 2, {"process 2 died"});
  expect_others_fail("die-sync", 1, {"process 1 died"});
  expect_others_fail("throw", 1, {"process 1 threw"});
  expect_others_fail("leave", 0, {"process 0 ended its Job early"});
}

TEST(RunningFaults, AChildThatOutlivesAProcessDoesNotHideItsDeath) {
  expect_others_fail("die-after-exec", 1, {"process 1 died"});
  expect_others_fail("die-after-fork", 0, {"process 0 died"});
}

TEST(RunningFaults, AProcessThatStallsIsNamedAfterTheTimeout) {
  expect_others_fail("stall", 0, {"process 0 did not answer in 8 s"}, {{"DETDDP_TIMEOUT", "8"}});
}

TEST(RunningFaults, AProcessThatMakesAnotherCallIsNamedEverywhere) {
  expect_all_fail(3, {"fault", "barrier"}, process_2_is_faulty,
                  {"process 2 is at [barrier]", "forward_backward"});
  expect_all_fail(3, {"fault", "draw"}, process_2_is_faulty,
                  {"process 2 took", "job.generator(name)"});
  expect_all_fail(3, {"fault", "edit"}, process_2_is_faulty, {"process 2 has other weights"});
  expect_all_fail(3, {"fault", "freeze"}, process_2_is_faulty,
                  {"process 2", "trainable parameters"});
  expect_all_fail(3, {"fault", "skip-sync"}, process_2_is_faulty,
                  {"rank 5 reached its end", "batchnorm \"2\""});
  for (const Outcome& outcome : run_by_hand(3, {"fault", "none"}, process_2_is_faulty)) {
    EXPECT_EQ(outcome.out, "finished\n");
  }
}

bool is_running(const std::string& id) {
  const std::string status = read_file("/proc/" + id + "/stat");
  return !status.empty() && status.find(") Z") == std::string::npos;
}

void expect_all_gone(const std::string& ids) {
  std::istringstream words(ids);
  for (std::string id; words >> id;) {
    for (int wait = 0; wait < 1000 && is_running(id); ++wait) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    EXPECT_FALSE(is_running(id)) << id;
  }
}

TEST(RunCommand, EndsAllWhenOneFailsEvenThoseThatIgnoreItAndTheirChildren) {
  const Outcome outcome = run(launched(
      3, {"sh", "-c", "trap '' TERM; sleep 900 & echo $$ $!; [ $RANK = 1 ] && exit 7; wait"}));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_TRUE(mentions(outcome.err, {"process 1 exited with status 7"}));
  EXPECT_EQ(std::ranges::count(outcome.out, '\n'), 3);
  expect_all_gone(outcome.out);
}

TEST(RunCommand, ForwardsSignals) {
  Process launcher(launched(
      2, {"sh", "-c", "trap 'echo caught; exit 143' TERM; sleep 900 & echo ready $RANK; wait"}));
  ASSERT_TRUE(launcher.wait_for("ready 0") && launcher.wait_for("ready 1"));
  launcher.signal(SIGTERM);
  const Outcome outcome = launcher.finish();
  EXPECT_EQ(outcome.status, 128 + SIGTERM);
  EXPECT_TRUE(mentions(outcome.out, {"caught\ncaught\n"}));
}

TEST(RunCommand, LeavesNoProcessWhenItIsKilled) {
  const ScratchFolder folder;
  Process launcher(launched(1, {"sh", "-c", "echo $$; exec sleep 900"}),
                   {{"TMPDIR", folder.path()}});
  ASSERT_TRUE(launcher.wait_for("\n"));
  launcher.signal(SIGKILL);
  expect_all_gone(launcher.finish().out);
}

// `timeout` moves its command to another process group.
TEST(RunCommand, LeavesNoneOfAWrappersChildrenWhenItIsKilled) {
  const ScratchFolder folder;
  Process launcher(
      launched(2,
               {"sh", "-c", "sleep 900 & timeout 900 sh -c \"echo $! \\$$; exec sleep 900\"; :"}),
      {{"TMPDIR", folder.path()}});
  ASSERT_TRUE(launcher.wait_for("\n", 2));
  launcher.signal(SIGKILL);
  expect_all_gone(launcher.finish().out);
}

TEST(RunCommand, RefusesBadArguments) {
  for (const Arguments& command :
       {launched(0, {"true"}), launched(2, {}), launched(2, {"no-such-program"})}) {
    const Outcome outcome = run(command);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_FALSE(outcome.err.empty());
  }
}

}  // namespace
}  // namespace detddp::test
