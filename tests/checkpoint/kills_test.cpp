#include <csignal>
#include <random>

#include "support/checks.h"
#include "support/programs.h"
#include "support/variables.h"

namespace detddp::test {
namespace {

// Each seed is another optimizer, scheduler, sampler and loop. KILL_RUNS asks for more of them.
TEST(Kills, RandomRunsKilledAtRandomStepsEndWithTheUnbrokenDigestsOnAnyLayout) {
  const ScratchFolder folder;
  const std::int64_t runs = detail::integer_variable("KILL_RUNS", 1, 10000).value_or(16);
  Arguments seeds;
  while (std::ssize(seeds) < runs) {
    seeds.push_back(std::to_string(seeds.size()));
  }
  const auto command = [&](const char* name) {
    return Arguments{program("random_run"), folder.path() / name} + seeds;
  };
  const Outcome unbroken = run(command("unbroken"), {{"DETDDP_THREADS", "1"}});
  ASSERT_EQ(unbroken.status, 0) << unbroken.err;
  EXPECT_EQ(unbroken.err, "");

  // Only the runs that have not ended take steps, so the kills move through all of them.
  std::mt19937 random(1);
  Outcome outcome;
  int kills = -1;
  do {
    const int processes = random() % 6 == 0 ? 3 : 1;
    outcome = run(processes > 1 ? launched(processes, command("killed")) : command("killed"),
                  {{"DETDDP_THREADS", std::to_string(1 + (random() % 4))},
                   {"DETDDP_WORKERS", std::to_string(random() % 3)},
                   {"DETDDP_KILL_AFTER", std::to_string(3 + (random() % 14))}});
    ASSERT_TRUE(outcome.status == 0 || outcome.status == 128 + SIGKILL ||
                mentions(outcome.err, {"signal 9"}))
        << outcome.err;
    ASSERT_LT(++kills, 10 * runs);
  } while (outcome.status != 0);
  EXPECT_GT(kills, runs);
  EXPECT_EQ(outcome.out, unbroken.out);

  const Arguments forgetful = {program("random_run"), folder.path() / "forgetful", "1"};
  run(forgetful, {{"FORGET", "1"}, {"DETDDP_KILL_AFTER", "7"}});
  const Outcome control = run(forgetful, {{"FORGET", "1"}});
  ASSERT_EQ(control.out.size(), 33) << control.err;
  EXPECT_EQ(unbroken.out.find(control.out), std::string::npos);
}

}  // namespace
}  // namespace detddp::test
