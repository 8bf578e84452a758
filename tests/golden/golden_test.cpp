// The files in fixtures/f7128ae/ were written by golden_runs, built against that commit. They are
// never recorded again: a difference means that released bits have changed.

#include <torch/version.h>

#include <map>

#include "support/checks.h"
#include "support/programs.h"

namespace detddp::test {
namespace {

using Digests = std::map<std::string, std::string>;

Digests digests_in(const std::string& text) {
  Digests digests;
  std::istringstream lines(text);
  for (std::string name, value; std::getline(lines, name, ':') && std::getline(lines, value);) {
    digests[name] = value;
  }
  return digests;
}

struct Golden : testing::Test {
  void SetUp() override {
    if (TORCH_VERSION_MAJOR != 2 || TORCH_VERSION_MINOR != 14) {
      GTEST_SKIP() << "level Portable needs the LibTorch that recorded the digests, 2.14";
    }
  }

  void expect_recorded(std::size_t lines, const Arguments& command,
                       const Variables& variables = {}) const {
    const Outcome outcome = run(command, variables);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const Digests found = digests_in(outcome.out);
    EXPECT_EQ(found.size(), lines);
    for (const auto& [name, value] : found) {
      EXPECT_EQ(value, recorded.at(name)) << name;
    }
  }

  const std::filesystem::path release =
      std::filesystem::path(DETDDP_SOURCE_DIR) / "tests" / "fixtures" / "f7128ae";
  const Digests recorded = digests_in(read_file(release / "digests.txt"));
  const std::string runs = program("golden_runs");
  ScratchFolder scratch;
};

TEST_F(Golden, EveryRunHasTheReleasedDigestOnThreeLayouts) {
  expect_recorded(26, {runs, "digests"}, {{"DETDDP_THREADS", "1"}, {"DETDDP_WORKERS", "0"}});
  expect_recorded(26, {runs, "digests"}, {{"DETDDP_THREADS", "3"}, {"DETDDP_BUCKET_KB", "1"}});
  expect_recorded(26, launched(2, {runs, "digests"}));
  EXPECT_NE(recorded.at("mean loss, average"), recorded.at("mean loss, average, another seed"));
}

TEST_F(Golden, TheReleasedCheckpointGeneratorAndSamplerContinueToTheReleasedBits) {
  expect_recorded(1, {runs, "resume", release}, {{"DETDDP_THREADS", "3"}});
}

TEST_F(Golden, TodaysTraceAndFilesAreTheReleasedOnes) {
  expect_recorded(1, {runs, "write", scratch.path()}, {{"DETDDP_TRACE", scratch.path()}});
  const Outcome diff =
      run({program("detddp"), "diff", release / "trace-0001.jsonl", scratch.path()});
  EXPECT_TRUE(mentions(diff.out, {"same: all 13 calls"})) << diff.err;
  EXPECT_EQ(read_file(scratch.path() / "generator.bin"), read_file(release / "generator.bin"));
}

TEST_F(Golden, AGlobalLocaleChangesNoDigestAndNoFile) {
  expect_recorded(1, {runs, "write", scratch.path(), "--grouping-locale"},
                  {{"DETDDP_TRACE", scratch.path()}});
  expect_recorded(1, {runs, "resume", scratch.path()});
  expect_recorded(1, {runs, "resume", release, "--grouping-locale"});
  EXPECT_TRUE(mentions(read_file(scratch.path() / "trace-0001.jsonl"), {R"("seed":"1234")"}));
}

TEST_F(Golden, ASamplerThatWasSavedWithGroupedDigitsLoads) {
  const Job job(JobOptions(1234, 5));
  torch::serialize::InputArchive archive;
  archive.load_from(release / "sampler-in-grouping-locale.pt");
  DetSampler sampler(job, 60'000, 1'000);
  sampler.load(archive);
  EXPECT_EQ(sampler.next_batch(), 6);
  EXPECT_TRUE(refused([&] { DetSampler(job, 60'000, 100).load(archive); }, {"batch 1,000"}));
}

}  // namespace
}  // namespace detddp::test
