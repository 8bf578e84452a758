#include <fcntl.h>
#include <sys/resource.h>

#include <csignal>

#include "checkpoint/snapshot_file.h"
#include "support/checks.h"
#include "support/file.h"
#include "support/models.h"
#include "support/programs.h"

namespace detddp::test {
namespace {

namespace fs = std::filesystem;

struct CheckpointFile : testing::Test {
  CheckpointFile() {
    step();
    checkpoint.add(ddp).add(optimizer).save(file);
    saved = read_file(file);
    step();
  }

  void step() {
    const auto [data, target] = random_examples(9);
    ddp.forward_backward(scatter(job, data, target), kClassify);
    optimizer.step();
  }

  std::string state() const {
    return digest(*ddp.module(), optimizer) + std::to_string(ddp.steps()) +
           std::to_string(current_generator().draws());
  }

  // And changes nothing, in memory or on disk.
  testing::AssertionResult refuses(Checkpoint& loader, const std::string& bytes,
                                   Words words) const {
    write_file(file, bytes);
    const std::string before = state();
    const testing::AssertionResult result = refused([&] { loader.resume(file); }, words);
    return state() == before && read_file(file) == bytes
               ? result
               : testing::AssertionFailure() << "something changed";
  }

  std::string replaced(const std::string& from, const std::string& to) const {
    return std::string(saved).replace(saved.find(from), from.size(), to);
  }

  ScratchFolder folder;
  fs::path file = folder.path() / "new folder" / "run.safetensors";
  std::vector<std::string> notices;
  Job job{layout(3, 1).on_notice([this](const std::string& notice) { notices.push_back(notice); })};
  DetDDP<nn::Sequential> ddp{job, noisy_net};
  torch::optim::Adam optimizer{ddp.parameters()};
  Checkpoint checkpoint{job};
  std::string saved;
};

TEST_F(CheckpointFile, ATruncatedAlteredForeignOrNewerOneIsRefused) {
  std::string flipped = saved;
  flipped.back() ^= 1;
  std::ostringstream torch_file;
  torch::save(ddp.module(), torch_file);
  EXPECT_TRUE(refuses(checkpoint, "", {"run.safetensors is truncated"}));
  EXPECT_TRUE(refuses(checkpoint, saved.substr(0, 100), {"truncated"}));
  EXPECT_TRUE(refuses(checkpoint, saved.substr(0, saved.size() - 3), {"truncated: 3 bytes"}));
  EXPECT_TRUE(refuses(checkpoint, saved + "\n", {"longer"}));
  EXPECT_TRUE(refuses(checkpoint, flipped, {"checksum"}));
  EXPECT_TRUE(refuses(checkpoint, replaced("0.001", "0.002"), {"checksum"}));
  EXPECT_TRUE(refuses(checkpoint, torch_file.str(), {"not a safetensors file", "torch::save"}));
  EXPECT_TRUE(refuses(checkpoint, std::string("\2\0\0\0\0\0\0\0{}", 10), {"no detddp checkpoint"}));
  EXPECT_TRUE(refuses(checkpoint, replaced(R"(format":"1")", R"(format":"2")"),
                      {"format 2", "newer detddp"}));
  EXPECT_TRUE(refuses(checkpoint, std::string(8, '\x7f') + saved.substr(8), {"64 MiB"}));
  EXPECT_TRUE(
      refused([&] { checkpoint.load(folder.path() / "absent"); }, {"absent", "No such file"}));
  EXPECT_TRUE(refused([&] { checkpoint.resume(folder.path()); }, {"not a regular file"}));
  EXPECT_FALSE(checkpoint.resume(folder.path() / "absent"));
}

TEST_F(CheckpointFile, SizesAreCheckedBeforeAnythingIsAllocated) {
  const auto claiming = [](const std::string& shape, const std::string& end) {
    const std::string header =
        R"({"__metadata__":{"detddp.format":"1"},"x":{"dtype":"U8","shape":[)" + shape +
        R"(],"data_offsets":[0,)" + end + "]}}";
    return std::string{static_cast<char>(header.size()), 0, 0, 0, 0, 0, 0, 0} + header;
  };
  EXPECT_TRUE(refuses(checkpoint, claiming("900000000000", "900000000000"), {"truncated"}));
  EXPECT_TRUE(refuses(checkpoint, claiming("4294967296,4294967296", "0"), {"1 TiB"}));
  EXPECT_TRUE(refuses(checkpoint, claiming("-1", "0"), {"out of range"}));
}

TEST_F(CheckpointFile, AnotherModelRecipeOrSetOfPartsIsRefused) {
  DetDDP other(job, plain_net);
  torch::optim::SGD sgd(ddp.parameters(), 0.1);
  std::int64_t counter = 0;
  EXPECT_TRUE(
      refuses(Checkpoint(job).add(other), saved, {"\"0.weight\" as Float [48, 6]", "[40, 6]"}));
  EXPECT_TRUE(refuses(Checkpoint(job).add(ddp).add(sgd), saved, {"kind = Adam", "SGD"}));
  EXPECT_TRUE(refuses(Checkpoint(job).add(ddp), saved, {"also holds \"optimizer/"}));
  EXPECT_TRUE(refuses(Checkpoint(job).add(ddp).add(optimizer).add(counter, "n"), saved,
                      {"has no \"value/n\""}));

  detail::Snapshot snapshot = detail::read_snapshot(file);
  snapshot.values["recipe/seed"] = "2";
  detail::write_snapshot(file, snapshot);
  EXPECT_TRUE(refuses(checkpoint, read_file(file), {"seed = 2", "this run has 1"}));
}

TEST_F(CheckpointFile, OneFromAnotherProcessorLoadsAndSaysWhatChanged) {
  checkpoint.load(file);
  EXPECT_TRUE(notices.empty());
  detail::Snapshot snapshot = detail::read_snapshot(file);
  snapshot.values["environment/processor"] = "Some Other CPU";
  detail::write_snapshot(file, snapshot);
  checkpoint.load(file);
  ASSERT_EQ(notices.size(), 1);
  EXPECT_TRUE(mentions(notices[0], {"processor was Some Other CPU", "bits may differ"}));
}

TEST_F(CheckpointFile, AFullDiskOrARivalWriterLeavesThePreviousOneWhole) {
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const auto outer = std::signal(SIGXFSZ, SIG_IGN);
  for (const std::size_t room : {std::size_t{0}, std::size_t{50}, saved.size() - 1}) {
    const rlimit small{room, limit.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
    const auto result =
        refused([&] { checkpoint.save(file); }, {"cannot write", "free some space"});
    setrlimit(RLIMIT_FSIZE, &limit);
    EXPECT_TRUE(result);
    EXPECT_EQ(std::distance(fs::directory_iterator(file.parent_path()), {}), 1);
  }
  std::signal(SIGXFSZ, outer);

  const detail::File rival(file.string() + ".partial", O_WRONLY | O_CREAT);
  ASSERT_TRUE(rival.try_lock());
  EXPECT_TRUE(refused([&] { checkpoint.save(file); }, {"another run"}));
  EXPECT_TRUE(read_file(file) == saved);
}

TEST_F(CheckpointFile, SavingFollowsALinkAndRefusesWhatItCannotHold) {
  const fs::path link = folder.path() / "link";
  fs::create_symlink(file, link);
  checkpoint.save(link);
  EXPECT_TRUE(fs::is_symlink(link));
  EXPECT_TRUE(read_file(file) != saved);
  EXPECT_TRUE(refused([&] { checkpoint.save(folder.path()); }, {"not a regular file"}));
  EXPECT_TRUE(refused([&] { ddp.accumulate([&] { checkpoint.save(file); }); }, {"between steps"}));
  EXPECT_TRUE(refused([&] { checkpoint.add(ddp).save(file); }, {"two parts", "another name"}));
}

TEST_F(CheckpointFile, WeightsAloneLoadIntoAPlainModuleAndATieIsStoredOnce) {
  const auto tied = [] {
    const nn::Linear twice(4, 4);
    return nn::Sequential(twice, twice);
  };
  nn::Sequential model = tied();
  nn::Sequential fresh = tied();
  Checkpoint(job).add(*model, "net").save(file);
  EXPECT_EQ(detail::read_snapshot(file).tensors.size(), 2);
  EXPECT_TRUE(refused([&] { load_weights(*fresh, file); }, {"no tensor \"0.weight\""}));
  EXPECT_NE(digest(*fresh), digest(*model));
  load_weights(*fresh, file, "net");
  EXPECT_EQ(digest(*fresh), digest(*model));
}

TEST_F(CheckpointFile, PythonLoadsItIntoTheSameModel) {
  const fs::path script =
      fs::path(DETDDP_SOURCE_DIR) / "tests" / "checkpoint" / "load_in_python.py";
  if (run({"python", "-c", "import torch, safetensors"}).status != 0) {
    GTEST_SKIP() << "needs Python with torch and safetensors";
  }
  ddp.eval();
  at::Tensor input = random_examples(5).data;
  at::Tensor output = ddp.forward(input);
  checkpoint.add(input, "input").add(output, "output").save(file);
  const Outcome outcome = run({"python", script, file});
  EXPECT_EQ(outcome.out, "the outputs agree\n") << outcome.err;
}

}  // namespace
}  // namespace detddp::test
