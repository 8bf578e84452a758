// Other processors, as QEMU emulates them.

#include <set>
#include <sstream>

#include "examples/image_files.h"
#include "support/checks.h"

namespace detddp::test {
namespace {

constexpr std::array kProcessors = {"Haswell", "EPYC-Rome"};

struct SlowProcessors : testing::Test {
  void SetUp() override {
    if (run({"sh", "-c", "command -v qemu-x86_64"}).status != 0) {
      GTEST_SKIP() << "needs qemu-x86_64, from the package qemu-user";
    }
  }

  // Without `check`, it does not warn of each feature that it cannot emulate.
  static Arguments on(const std::string& processor, const Arguments& command) {
    return Arguments{"qemu-x86_64", "-cpu", processor + ",check=off"} + command;
  }

  static std::string digest_of(const Arguments& command) {
    const Outcome outcome = run(command);
    EXPECT_TRUE(outcome.last_line().starts_with("digest ")) << outcome.err;
    EXPECT_EQ(outcome.err.find("detddp:"), std::string::npos) << outcome.err;
    return outcome.last_line();
  }

  Arguments images(const Arguments& flags) const {
    return Arguments{program("train_images"),
                     "--data",
                     files.path(),
                     "--replicas",
                     "3",
                     "--batch",
                     "9",
                     "--steps",
                     "3"} +
           flags;
  }

  ImageFiles files;
};

TEST_F(SlowProcessors, TheImageTrainerHasOnePortableDigestAndSeveralStandardOnes) {
  const std::string portable = digest_of(images({"--portable"}));
  std::set<std::string> standard = {digest_of(images({}))};
  for (const char* processor : kProcessors) {
    EXPECT_EQ(digest_of(on(processor, images({"--portable"}))), portable) << processor;
    standard.insert(digest_of(on(processor, images({}))));
  }
  EXPECT_GT(standard.size(), 1);
}

TEST_F(SlowProcessors, TheTextTrainerHasOnePortableDigest) {
  write_file(files.path() / "text",
             "One.\nTwo and three.\nFour, five.\nSix and seven and eight and nine, then ten.\n");
  const Arguments train = {program("train_text"),
                           "--portable",
                           "--data",
                           files.path() / "text",
                           "--replicas",
                           "3",
                           "--steps",
                           "2",
                           "--sample",
                           "8"};
  const std::string expected = digest_of(train);
  for (const char* processor : kProcessors) {
    EXPECT_EQ(digest_of(on(processor, train)), expected) << processor;
  }
}

TEST_F(SlowProcessors, OneJobAndOneCheckpointSpanTwoProcessorsAtLevelPortableOnly) {
  const Arguments mixed = {
      "sh", "-c", R"([ "$RANK" = 0 ] || set -- qemu-x86_64 -cpu Haswell,check=off "$@"; exec "$@")",
      "sh"};
  const std::string expected = digest_of(images({"--portable"}));
  EXPECT_EQ(digest_of(launched(2, mixed + images({"--portable"}))), expected);
  EXPECT_TRUE(mentions(run(launched(2, mixed + images({}))).err, {"processor", "level Portable"}));

  const Arguments saved = images({"--portable", "--checkpoint", files.path() / "run"});
  digest_of(saved + Arguments{"--steps", "1"});
  EXPECT_EQ(digest_of(on("EPYC-Rome", saved)), expected);
}

TEST_F(SlowProcessors, EveryOperatorInTheSweepHasOneResult) {
  const Outcome native = run({program("operator_sweep")});
  ASSERT_EQ(native.status, 0) << native.err;
  EXPECT_GT(std::ranges::count(native.out, '\n'), 600);
  for (const char* processor : kProcessors) {
    std::istringstream expected(native.out);
    std::istringstream emulated(run(on(processor, {program("operator_sweep")})).out);
    for (std::string wanted, line; std::getline(expected, wanted);) {
      std::getline(emulated, line);
      EXPECT_EQ(line, wanted) << processor;
    }
  }
}

TEST_F(SlowProcessors, OneWithoutAvx2IsRefused) {
  const Outcome outcome = run(on("Nehalem", images({"--portable"})));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_TRUE(mentions(outcome.err, {"AVX2", "level Standard"}));
}

}  // namespace
}  // namespace detddp::test
