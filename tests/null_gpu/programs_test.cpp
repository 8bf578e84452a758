// The project's programs, which inherit the null GPU from the test.

#include <map>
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

struct CountedStep {
  std::int64_t launches, waits, gloo, nccl, copies;
};

// By workload, and then by layout.
std::map<std::string, std::map<std::string, CountedStep>> read_counts(const std::string& text) {
  std::map<std::string, std::map<std::string, CountedStep>> counts;
  const std::regex line(
      R"((\w+) (\w+) launches=(\d+) waits=(\d+) gloo=(\d+) nccl=(\d+) copies=(\d+)\n)");
  for (std::sregex_iterator match(text.begin(), text.end(), line), end; match != end; ++match) {
    const auto number = [&](int group) { return std::stoll(match->str(group)); };
    counts[match->str(1)][match->str(2)] = {number(3), number(4), number(5), number(6), number(7)};
  }
  return counts;
}

TEST_F(NullPrograms, ASteadyStepOfEachWorkloadKeepsWithinItsCounts) {
  const Outcome outcome = run({source() / "scripts/gpu_counts.sh", program(""), "--copies"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const auto counts = read_counts(outcome.out);
  constexpr std::int64_t kFloatsIn25MiB = (25 << 20) / 4;
  for (const auto& [workload, parameters] : {std::pair("mlp", 1'863'690),
                                             {"cnn", 421'834},
                                             {"gpt", 834'304},
                                             {"resnet18", 11'689'512},
                                             {"gpt2", 124'439'808}}) {
    SCOPED_TRACE(detail::concat(workload, " in\n", outcome.out));
    const auto& by_layout = counts.at(workload);
    const CountedStep& plain = by_layout.at("plain");
    for (const auto& [layout, gpus] : {std::pair("1x1", 1), {"1x4", 4}, {"4x1", 1}}) {
      const CountedStep& step = by_layout.at(layout);
      EXPECT_EQ(step.waits, 0) << layout;
      EXPECT_EQ(step.gloo, 0) << layout;
      EXPECT_GT(step.launches, 0) << layout;
      EXPECT_LE(10 * step.launches, 11 * gpus * plain.launches) << layout;
    }
    const std::int64_t buckets = (parameters / kFloatsIn25MiB) + 1;
    EXPECT_EQ(by_layout.at("4x1").nccl, 2 * buckets);
    EXPECT_EQ(by_layout.at("1x4").nccl, 0);
    // For each other GPU: the buckets, and a few for weights, statistics, the loss and the model's
    // own.
    EXPECT_LE(by_layout.at("1x4").copies, (3 * (buckets + 5)) + (4 * plain.copies));
  }
}

}  // namespace
}  // namespace detddp::test
