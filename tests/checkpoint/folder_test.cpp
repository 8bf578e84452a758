#include "support/json.h"
#include "support/programs.h"
#include "support/reference.h"

namespace detddp::test {
namespace {

using Steps = std::vector<std::int64_t>;

struct Folder : testing::Test {
  Folder() { checkpoint.add(value, "value"); }

  std::filesystem::path file(std::int64_t step) const {
    return path / fmt::format("step-{:08}.safetensors", step);
  }
  Steps steps() const {
    Steps found;
    for (std::int64_t step = 0; step < 20; ++step) {
      if (std::filesystem::exists(file(step))) {
        found.push_back(step);
      }
    }
    return found;
  }
  void save_each(CheckpointFolder& folder, const std::vector<std::optional<double>>& metrics) {
    for (const std::optional<double> metric : metrics) {
      ++value;
      EXPECT_EQ(folder.save(value, metric), file(value));
    }
  }

  ScratchFolder scratch;
  std::filesystem::path path = scratch.path() / "run";
  Notices notices;
  Job job{notices.of(layout(3, 1))};
  Checkpoint checkpoint{job};
  std::int64_t value = 0;
};

TEST_F(Folder, KeepsTheLastAndTheBestAcrossARestart) {
  const auto options = CheckpointFolderOptions().keep_last(2).keep_best(2);
  CheckpointFolder first(checkpoint, path, options);
  EXPECT_FALSE(first.resume() || first.latest() || first.best());
  save_each(first, {0.5, 0.2, NAN, 0.2, std::nullopt, 0.9});
  EXPECT_EQ(steps(), (Steps{2, 4, 5, 6}));
  EXPECT_EQ(first.best(), file(2));

  value = 0;
  CheckpointFolder second(checkpoint, path, options);
  ASSERT_TRUE(second.resume());
  save_each(second, {0.1, 0.8, 0.7, 0.05});
  second.save(value);
  EXPECT_EQ(steps(), (Steps{7, 9, 10}));
  EXPECT_EQ(second.best(), file(10));
  EXPECT_EQ(
      CheckpointFolder(checkpoint, path, CheckpointFolderOptions().greater_is_better(true)).best(),
      file(9));
  checkpoint.load(file(7));
  EXPECT_EQ(value, 7);
}

TEST_F(Folder, DeletesOnlyItsOwnWholeFilesAndWhatAKillLeft) {
  CheckpointFolder folder(checkpoint, path, CheckpointFolderOptions().keep_last(1));
  save_each(folder, {std::nullopt});
  const std::vector<std::filesystem::path> others = {path / "notes", path / "step-1.safetensors",
                                                     file(1).string() + ".bak", file(0)};
  for (const auto& other : others) {
    write_file(other, "mine");
  }
  write_file(file(1).string() + ".partial", "cut");
  save_each(folder, {std::nullopt});
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(path), {}), 5);
  EXPECT_TRUE(
      std::ranges::all_of(others, [](const auto& other) { return read_file(other) == "mine"; }));
  EXPECT_TRUE(mentions(notices.text, {"step-00000000", "neither ranked nor deleted"}));
}

TEST_F(Folder, AnotherRunsFilesAStepBackAndADamagedLatestAreRefused) {
  CheckpointFolder folder(checkpoint, path);
  save_each(folder, {1, 2, 3});
  EXPECT_TRUE(refused([&] { folder.save(2); }, {"has step 3"}));
  EXPECT_TRUE(
      refused([&] { CheckpointFolder(checkpoint, path).save(9); }, {"did not resume from"}));
  write_file(file(3), read_file(file(3)).substr(0, 40));
  EXPECT_TRUE(refused([&] { folder.resume(); }, {"step-00000003", "truncated", "move this one"}));
  EXPECT_EQ(steps(), (Steps{1, 2, 3}));
  EXPECT_TRUE(refused([&] { CheckpointFolder(checkpoint, file(1)); }, {"cannot write"}));
  EXPECT_TRUE(
      refused([&] { CheckpointFolder(checkpoint, path, CheckpointFolderOptions().keep_last(0)); },
              {"keep_last"}));
}

// Each process has a scratch folder of its own, and the others' stay empty.
TEST_F(Folder, ProcessesNeedNoSharedDisk) {
  if (in_processes(3)) {
    CheckpointFolder folder(checkpoint, path, CheckpointFolderOptions().keep_last(1));
    save_each(folder, {0.1, 0.3, 0.2});
    EXPECT_EQ(folder.best(), file(1));
    value = 0;
    EXPECT_TRUE(folder.resume());
    EXPECT_EQ(value, 3);
    EXPECT_EQ(steps(), (job.process() == 0 ? Steps{1, 3} : Steps()));
  }
}

TEST_F(Folder, ShowPrintsTheLatestOnesStepRecipeEnvironmentAndTensors) {
  DetDDP ddp(job, plain_net);
  torch::optim::Adam optimizer(ddp.parameters(), 0.25);
  ddp.forward_backward(random_examples(6), kClassify);
  CheckpointFolder folder(checkpoint.require("data", "noise").add(ddp).add(optimizer), path);
  save_each(folder, {0.5, 0.75});
  const Outcome shown = run({program("detddp"), "show", path});
  EXPECT_TRUE(mentions(shown.out, {"step-00000002", "model at step 1", "noise", TORCH_VERSION,
                                   "0.75", "optimizer/group 0/lr", "Float [40, 6]"}))
      << shown.err;
  const auto json = detail::Json::parse(run({program("detddp"), "show", "--json", file(1)}).out);
  EXPECT_EQ(json["recipe"]["replicas"], "3");
  EXPECT_EQ(json["tensors"]["0.bias"]["bytes"], 160);

  write_file(path / "caf\xe9", read_file(file(1)).substr(0, 99));
  const Outcome damaged = run({program("detddp"), "show", path / "caf\xe9"});
  EXPECT_EQ(damaged.status, 2);
  EXPECT_TRUE(mentions(damaged.err, {"caf\xe9 is truncated"}));
}

}  // namespace
}  // namespace detddp::test
