#include "distributed/launch.h"

#include <unistd.h>

#include <list>

#include "support/checks.h"
#include "support/programs.h"
#include "support/variables.h"

namespace detddp::test {
namespace {

// Earlier groups override later ones.
detail::Launch launch_with(std::initializer_list<Variables> groups) {
  Variables all;
  for (const Variables& group : groups) {
    all.insert(group.begin(), group.end());
  }
  all.insert({{"MASTER_ADDR", "127.0.0.1"}, {"MASTER_PORT", "29500"}});
  std::list<detail::ScopedVariable> set;
  for (const auto& [name, value] : all) {
    set.emplace_back(name.c_str(), value.c_str());
  }
  return detail::read_launch();
}

std::string place_with(std::initializer_list<Variables> groups) {
  const detail::Launch launch = launch_with(groups);
  return detail::concat(launch.process, " of ", launch.processes);
}

Variables torch_variables(const char* rank, const char* size) {
  return {{"RANK", rank}, {"WORLD_SIZE", size}};
}

Variables slurm_variables(const char* rank, const char* size) {
  return {{"SLURM_PROCID", rank}, {"SLURM_STEP_NUM_TASKS", size}};
}

std::vector<Variables> third_of_four() {
  return {slurm_variables("2", "4"),
          {{"OMPI_COMM_WORLD_RANK", "2"}, {"OMPI_COMM_WORLD_SIZE", "4"}},
          {{"PMI_RANK", "2"}, {"PMI_SIZE", "4"}}};
}

TEST(LaunchVariables, AStrayRankOrWorldSizeDoesNotBeatTheLauncher) {
  for (const Variables& launcher : third_of_four()) {
    EXPECT_EQ(place_with({launcher, {{"RANK", "0"}}}), "2 of 4");
    EXPECT_EQ(place_with({launcher, {{"WORLD_SIZE", "8"}}}), "2 of 4");
    EXPECT_EQ(place_with({launcher, torch_variables("0", "1")}), "2 of 4");
    EXPECT_EQ(place_with({launcher, torch_variables("0", "4")}), "2 of 4");
  }
}

TEST(LaunchVariables, AnInnerLauncherOrALargerJobBeatsTheOuterOne) {
  for (const Variables& outer : third_of_four()) {
    EXPECT_EQ(place_with({outer, torch_variables("1", "2"), {{"TORCHELASTIC_RUN_ID", "none"}}}),
              "1 of 2");
    EXPECT_EQ(place_with({outer, torch_variables("1", "2"), {{"DETDDP_STORE_FILE", "store"}}}),
              "1 of 2");
    EXPECT_EQ(place_with({outer, torch_variables("6", "8")}), "6 of 8");
    EXPECT_EQ(place_with({outer, slurm_variables("0", "1")}), "2 of 4");
  }
}

TEST(LaunchVariables, AProgramTypedInAnInteractiveSlurmShellIsAlone) {
  const Variables shell = {{"SLURM_PTY_PORT", "4000"}, {"SLURM_TASK_PID", "1"},
                           {"SLURM_PROCID", "0"},      {"SLURM_STEP_NUM_TASKS", "4"},
                           {"PMI_RANK", "0"},          {"PMI_SIZE", "4"}};
  EXPECT_EQ(place_with({{{"MASTER_ADDR", ""}}, shell}), "0 of 1");
  EXPECT_EQ(place_with({{{"SLURM_TASK_PID", std::to_string(getpid())}}, shell}), "0 of 4");
  EXPECT_EQ(place_with({slurm_variables("3", "4"), shell}), "3 of 4");
  EXPECT_EQ(place_with({{{"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "2"}}, shell}), "0 of 2");
}

TEST(LaunchVariables, EverySpellingOfLoopbackKeepsTheStoreOnIt) {
  for (const char* host : {"127.0.0.1", "localhost", "LocalHost", "127.1", "2130706433"}) {
    const detail::Launch launch = launch_with({{{"MASTER_ADDR", host}}, torch_variables("0", "2")});
    EXPECT_EQ(launch.host, "127.0.0.1") << host;
    EXPECT_TRUE(launch.host_is_loopback && launch.on_one_host) << host;
  }
  // Only parsed: nothing connects to this address, which is reserved for examples.
  EXPECT_FALSE(
      launch_with({{{"MASTER_ADDR", "192.0.2.1"}}, torch_variables("0", "2")}).host_is_loopback);
}

TEST(LaunchVariables, ALoopbackAddressIsRefusedOnSeveralHosts) {
  const std::vector<Variables> launchers = third_of_four();
  for (const auto& [launcher, hosts] : std::vector<std::pair<Variables, Variables>>{
           {launchers[0], {{"SLURM_STEP_TASKS_PER_NODE", "2(x2)"}}},
           {launchers[0], {{"SLURM_STEP_NUM_NODES", "2"}}},
           {launchers[1], {{"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}}},
           {launchers[2], {{"MPI_LOCALNRANKS", "2"}}},
           {torch_variables("2", "4"), {{"LOCAL_WORLD_SIZE", "2"}}}}) {
    EXPECT_EQ(place_with({launcher}), "2 of 4");
    EXPECT_TRUE(refused([&] { launch_with({launcher, hosts}); },
                        {"MASTER_ADDR is 127.0.0.1", "several hosts", "host of process 0"}));
  }
}

}  // namespace
}  // namespace detddp::test
