// The project's programs, which inherit the null GPU from the test.

#include <regex>

#include "null_gpu/null_test.h"
#include "support/error.h"

namespace detddp::test {
namespace {

using NullPrograms = NullTest;

const std::filesystem::path& source() {
  static const std::filesystem::path folder = DETDDP_SOURCE_DIR;
  return folder;
}

// An epoch in each layout, each resuming the one before.
void train_an_epoch_in_each_layout(const Arguments& trainer) {
  const ScratchFolder folder;
  const Arguments saved = trainer + Arguments{"--checkpoint", folder.path() / "run"};
  const std::array<std::pair<Arguments, const char*>, 3> layouts = {
      {{saved + Arguments{"--devices", "0"}, "layout: cuda:0, processes 1"},
       {saved, "layout: cuda:0 cuda:1 cuda:2 cuda:3, processes 1"},
       {launched(4, saved), "layout: cuda:0, processes 4"}}};
  int epoch = 0;
  for (const auto& [command, layout] : layouts) {
    const Outcome outcome = run(command + Arguments{"--epochs", std::to_string(++epoch)});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_TRUE(mentions(outcome.out, {layout, epoch > 1 ? "resumed from" : "",
                                       detail::concat("epoch ", epoch), "\ntest ", "\ndigest "}));
  }
}

TEST_F(NullPrograms, TrainImagesRunsWholeEpochs) {
  train_an_epoch_in_each_layout(
      {program("train_images"), "--data", "generated", "--batch", "1024"});
}

// A sample would need the model's values.
TEST_F(NullPrograms, TrainTextRunsWholeEpochs) {
  train_an_epoch_in_each_layout(
      {program("train_text"), "--data", source() / "docs/formats.md", "--sample", "0"});
}

TEST_F(NullPrograms, ResNetAndAutocastTakeSteps) {
  for (const Arguments& trainer :
       {Arguments{program("train_images"), "--data", "generated", "--model", "resnet18"},
        Arguments{program("train_text"), "--sample", "0"}}) {
    const Outcome outcome = run(trainer + Arguments{"--autocast", "--steps", "2"});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
  }
}

TEST_F(NullPrograms, TheCountsHaveALineForEachWorkloadAndLayout) {
  const Outcome outcome = run({source() / "scripts/gpu_counts.sh", program("")});
  std::string pattern;
  for (const char* workload : {"cnn", "gpt", "mlp"}) {
    for (const char* rest :
         {"plain launches=# waits=0 gloo=0 nccl=0", "1x1 launches=# waits=1 gloo=0 nccl=0",
          "1x4 launches=# waits=1 gloo=0 nccl=0", "4x1 launches=# waits=# gloo=# nccl=#"}) {
      pattern += detail::concat(workload, " ", rest, "\n");
    }
  }
  const std::regex expected(std::regex_replace(pattern, std::regex("#"), "[1-9][0-9]*"));
  EXPECT_TRUE(std::regex_match(outcome.out, expected)) << outcome.out << outcome.err;
}

}  // namespace
}  // namespace detddp::test
