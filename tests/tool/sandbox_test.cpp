#include "examples/image_files.h"
#include "support/checks.h"
#include "support/programs.h"

namespace detddp::test {
namespace {

struct VerifyRuns : testing::Test {
  Outcome verify_run(const Arguments& flags, const Variables& variables = {}) const {
    return run(Arguments{program("detddp"), "verify"} + flags + Arguments{"--"} + train, variables);
  }
  std::map<std::filesystem::path, std::string> files() const {
    std::map<std::filesystem::path, std::string> found;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder.path())) {
      found[entry.path()] = entry.is_directory() ? "" : read_file(entry.path());
    }
    return found;
  }
  void expect_protection(const char* sandbox, const char* words) const {
    run(train);
    write_file(folder.path() / "log", "the real run's");
    const auto before = files();
    const Outcome outcome = verify_run({"--steps", "3", "--sandbox", sandbox}, {{"KEEP_OWN", "1"}});
    if (mentions(outcome.err, {"does not allow"})) {
      GTEST_SKIP() << outcome.err;
    }
    EXPECT_TRUE(mentions(outcome.out, {words, "same: every layout"})) << outcome.err;
    EXPECT_TRUE(files() == before);
    run(train, {{"KEEP_OWN", "1"}, {"DETDDP_STOP_AFTER", "0"}});
    EXPECT_TRUE(files().empty());
  }

  ScratchFolder folder;
  Arguments train = {program("random_run"), folder.path(), "1"};
};

TEST_F(VerifyRuns, AnOverlayKeepsAProgramFromReplacingAndDeletingFiles) {
  expect_protection("overlay", "discarded");
}

TEST_F(VerifyRuns, SoDoesTheReadOnlySandbox) { expect_protection("read-only", "only to TMPDIR"); }

TEST_F(VerifyRuns, UnderAnOverlayAProgramReadsBackWhatItWroteByARelativePath) {
  const Outcome outcome =
      run({"env", "-C", folder.path(), program("detddp"), "verify", "--sandbox", "overlay", "--",
           "sh", "-c", "mkdir a && echo written > a/b && cat a/b; exit 1"});
  if (mentions(outcome.err, {"does not allow"})) {
    GTEST_SKIP() << outcome.err;
  }
  EXPECT_TRUE(mentions(outcome.err, {"ended with:\n  written"}));
  EXPECT_TRUE(files().empty());
}

TEST_F(VerifyRuns, AKillAndResumeFindsAForgottenScheduler) {
  const Outcome whole = verify_run({});
  EXPECT_EQ(whole.status, 0) << whole.err;
  EXPECT_TRUE(mentions(whole.out, {"steps and resumed: same"}));
  const Outcome forgetful = verify_run({}, {{"FORGET", "1"}});
  EXPECT_EQ(forgetful.status, 1) << forgetful.err;
  EXPECT_TRUE(
      mentions(forgetful.out, {"and resumed: differs at step", "weights", "such as a scheduler"}));
}

TEST_F(VerifyRuns, WhatWasSkippedIsSaidWithItsReason) {
  const ImageFiles images;
  train = {program("train_images"),
           "--data",
           images.path(),
           "--model",
           "mlp",
           "--replicas",
           "1",
           "--steps",
           "2"};
  EXPECT_TRUE(
      mentions(verify_run({}).out, {"skipped: one replica", "skipped: no checkpoint was saved"}));
}

TEST_F(VerifyRuns, ClosedStandardStreamsDoNotDamageATrace) {
  const auto trace_of = [&](const std::string& name, const std::string& redirection) {
    run({"sh", "-c",
         R"(exec "$0" --data generated --model mlp --steps 2 --trace "$1" )" + redirection,
         program("train_images"), folder.path() / name});
    return read_file(folder.path() / name / "trace-0001.jsonl");
  };
  const std::string whole = trace_of("open", "");
  ASSERT_TRUE(mentions(whole, {"\"end\""}));
  EXPECT_TRUE(trace_of("closed", ">&-") == whole);
  EXPECT_TRUE(trace_of("all closed", "<&- >&- 2>&-") == whole);
}

TEST_F(VerifyRuns, UnderAnOverlayAProgramFindsAndRenamesWhatItSaved) {
  const ImageFiles images;
  const std::string train_until =
      program("train_images") + " --model mlp --data " + images.path().string() + " --steps ";
  const Outcome outcome = run({"env", "-C", folder.path(), program("detddp"), "verify", "--sandbox",
                               "overlay", "--", "sh", "-c",
                               train_until + "1 --checkpoint first && mv first second && " +
                                   train_until + "2 --checkpoint second; exit 1"});
  if (mentions(outcome.err, {"does not allow"})) {
    GTEST_SKIP() << outcome.err;
  }
  EXPECT_TRUE(mentions(outcome.err, {"resumed from second"}));
  EXPECT_TRUE(files().empty());
}

}  // namespace
}  // namespace detddp::test
