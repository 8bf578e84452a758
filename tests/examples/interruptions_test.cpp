#include <csignal>
#include <random>
#include <set>

#include "checkpoint/snapshot_file.h"
#include "examples/image_files.h"
#include "processes/torchrun.h"
#include "support/checks.h"

namespace detddp::test {
namespace {

constexpr std::int64_t kSteps = 270;

struct SlowInterruptions : testing::Test {
  Arguments command(const std::string& checkpoint) const {
    return {program("train_images"),
            "--data",
            images.path(),
            "--replicas",
            "5",
            "--batch",
            "24",
            "--steps",
            std::to_string(kSteps),
            "--checkpoint",
            checkpoint};
  }

  std::string unbroken() const {
    const std::string other = images.path() / "unbroken";
    EXPECT_EQ(run(command(other) + Arguments{"--threads", "1"}).status, 0);
    return read_file(other);
  }

  // Also checks that the file is whole.
  std::int64_t saved_step() const {
    return std::filesystem::exists(file)
               ? std::stoll(detail::read_snapshot(file).values["model/steps"])
               : -1;
  }

  void wait_past(std::int64_t step) const {
    for (int wait = 0; wait < 100000 && saved_step() <= std::min(step, kSteps - 1); ++wait) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  ImageFiles images;
  std::string file = images.path() / "run.safetensors";
  Arguments saving_often = command(file) + Arguments{"--checkpoint-every", "1"};
};

TEST_F(SlowInterruptions, FiftyKillsOnChangingLayoutsEndWithTheUnbrokenRunsFile) {
  std::mt19937 random(1);
  const auto number = [&](unsigned low, unsigned high) {
    return low + (random() % (high - low + 1));
  };
  std::set<std::int64_t> steps;
  for (int kill = 0; kill < 50; ++kill) {
    const Arguments layout = {"--threads",   std::to_string(number(1, 5)),
                              "--workers",   std::to_string(number(0, 3)),
                              "--bucket-kb", std::to_string(number(8, 200))};
    Process trainer(kill % 4 == 3 ? launched(static_cast<int>(number(2, 3)), saving_often + layout)
                                  : saving_often + layout,
                    {{"TMPDIR", images.path()}});
    // Some kills fall in start-up and loading, and the rest in a step or a save.
    ASSERT_TRUE(trainer.wait_for("layout:"));
    if (kill % 5 != 0) {
      wait_past(saved_step());
    }
    std::this_thread::sleep_for(std::chrono::microseconds(number(0, 20000)));
    trainer.signal(SIGKILL);
    EXPECT_EQ(trainer.finish().status, 128 + SIGKILL);
    steps.insert(saved_step());
  }
  EXPECT_GT(steps.size(), 30);
  EXPECT_TRUE(mentions(run(command(file)).out, {"resumed from"}));
  EXPECT_TRUE(read_file(file) == unbroken());
  EXPECT_TRUE(mentions(run(command(file) + Arguments{"--steps", "3"}).err, {"past the 3"}));
  EXPECT_TRUE(mentions(run(command(file) + Arguments{"--data", "generated"}).err, {"recipe/data"}));
}

TEST_F(SlowInterruptions, ASignalToOneProcessStopsAllAtOneSavedStep) {
  const ScratchFolder rendezvous;
  for (const int signal : {SIGTERM, SIGINT}) {
    const auto as = [&](const char* rank) {
      return Variables{{"RANK", rank},
                       {"WORLD_SIZE", "2"},
                       {"DETDDP_STORE_FILE", rendezvous.path() / std::to_string(signal)}};
    };
    Process first(command(file), as("0"));
    Process second(command(file), as("1"));
    ASSERT_TRUE(first.wait_for("test accuracy"));
    second.signal(signal);
    for (const Outcome& outcome : {first.finish(), second.finish()}) {
      EXPECT_EQ(outcome.status, 128 + signal);
      EXPECT_TRUE(mentions(outcome.err, {"saved step " + std::to_string(saved_step()) + ";"}));
    }
  }
  run(command(file));
  EXPECT_TRUE(read_file(file) == unbroken());
}

TEST_F(SlowInterruptions, TorchrunsRestartsEndWithTheUnbrokenRunsFile) {
  if (!has_torchrun()) {
    GTEST_SKIP() << kTorchrunNeeds;
  }
  // Each process leaves its id behind, and takes a layout from the number of the restart.
  // It is a file, since torchrun rewrites dollar signs in arguments.
  write_file(images.path() / "id",
             R"(echo $$ > "$0$RANK"; exec "$@" --threads $((1 + TORCHELASTIC_RESTART_COUNT % 3)))");
  const Arguments wrapper = {"sh", images.path() / "id"};
  constexpr int kKills = 50;
  Process launcher(torchrun(2, kKills) + wrapper + saving_often);
  std::mt19937 random(2);
  for (int kill = 0; kill < kKills; ++kill) {
    ASSERT_TRUE(launcher.wait_for("layout:", kill + 1));
    wait_past(saved_step());
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 10000));
    ::kill(std::stoi(read_file(images.path() / ("id" + std::to_string(random() % 2)))), SIGKILL);
  }
  const Outcome outcome = launcher.finish();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(read_file(file) == unbroken());
}

}  // namespace
}  // namespace detddp::test
