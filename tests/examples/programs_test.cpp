#include <regex>

#include "examples/image_files.h"
#include "support/checks.h"

namespace detddp::test {
namespace {

struct TrainImages : testing::Test {
  Arguments command(const Arguments& flags) const {
    return Arguments{program("train_images"), "--data", files.path(), "--batch", "24"} + flags;
  }

  static std::string digest_of(const Arguments& command) {
    const Outcome outcome = run(command);
    EXPECT_TRUE(std::regex_match(outcome.last_line(), std::regex("digest [0-9a-f]{32}")))
        << outcome.err;
    return outcome.last_line();
  }

  ImageFiles files;
};

TEST_F(TrainImages, GivesOneDigestOnEveryLayoutAndAnotherForAnotherSeed) {
  const Arguments train = command({"--replicas", "7", "--steps", "30"});
  const std::string expected = digest_of(train + Arguments{"--threads", "1", "--workers", "0"});
  EXPECT_EQ(digest_of(train + Arguments{"--threads", "3", "--workers", "4", "--bucket-kb", "1"}),
            expected);
  EXPECT_EQ(digest_of(train + Arguments{"--threads", "8", "--local_rank=0"}), expected);
  EXPECT_EQ(digest_of(launched(3, train + Arguments{"--local-rank", "0"})), expected);
  EXPECT_NE(digest_of(train + Arguments{"--seed", "18446744073709551615"}), expected);
}

TEST_F(TrainImages, EpochsAndStepsAgreeAndOnlyFullEpochsAreEvaluated) {
  EXPECT_EQ(digest_of(command({"--epochs", "2"})), digest_of(command({"--steps", "18"})));
  const std::string out = run(command({"--steps", "20", "--model", "mlp"})).out;
  const std::regex accuracy("\ntest accuracy 0\\.[0-9]{4}\n");
  EXPECT_EQ(std::distance(std::sregex_iterator(out.begin(), out.end(), accuracy), {}), 2);
}

TEST_F(TrainImages, ResNet18GivesOneDigest) {
  const Arguments train = command({"--model", "resnet18", "--replicas", "3", "--steps", "2"});
  EXPECT_EQ(digest_of(train + Arguments{"--threads", "1"}), digest_of(launched(2, train)));
}

TEST_F(TrainImages, LearnsTheGeneratedSet) {
  const std::string out =
      run({program("train_images"), "--data", "generated", "--model", "mlp", "--epochs", "3"}).out;
  EXPECT_GT(std::stod(out.substr(out.rfind("test accuracy ") + 14)), 0.6);
}

TEST_F(TrainImages, BadInputIsAnErrorOnStandardError) {
  for (const Arguments& flags : {Arguments{"--replicas", "0"},
                                 {"--seed", "-1"},
                                 {"--batch", "1e3"},
                                 {"--model", "vit"},
                                 {"--batchnorm", "none"},
                                 {"--data", "/no/such/folder"},
                                 {"--steps", "1", "--epochs", "1"}}) {
    const Outcome outcome = run(command(flags));
    EXPECT_EQ(outcome.status, 2);
    EXPECT_EQ(outcome.out, "");
    EXPECT_TRUE(mentions(outcome.err, {flags.front()}));
  }
}

TEST(SmallExamples, MinimalIsTheReadmesListingAndHasOneDigest) {
  const std::filesystem::path root = DETDDP_SOURCE_DIR;
  EXPECT_TRUE(
      mentions(read_file(root / "README.md"), {read_file(root / "examples" / "minimal.cpp")}));
  const std::string expected = run({program("minimal")}, {{"DETDDP_THREADS", "1"}}).out;
  EXPECT_TRUE(expected.starts_with("digest "));
  EXPECT_EQ(run(launched(2, {program("minimal")}), {{"DETDDP_THREADS", "3"}}).out, expected);
}

TEST(SmallExamples, TheMigratedProgramLearnsAsTheOriginalDoes) {
  for (const char* name : {"migration_before", "migration_after"}) {
    const Outcome outcome = run({program(name)});
    EXPECT_EQ(outcome.err, "");
    EXPECT_GT(std::stod(outcome.out.substr(outcome.out.find(' '))), 0.95) << name;
  }
}

TEST(SmallExamples, SharedGeneratorRepeatsUnderDetddp) {
  EXPECT_EQ(run({program("shared_generator")}).last_line(), "  distinct results: 1");
}

}  // namespace
}  // namespace detddp::test
