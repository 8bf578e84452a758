// Files of format 1, as a release wrote them. They are never regenerated.

#include "cli/trace_diff.h"
#include "support/checks.h"
#include "support/models.h"
#include "support/programs.h"

namespace detddp::test {
namespace {

std::filesystem::path fixture(const char* name) {
  return std::filesystem::path(DETDDP_SOURCE_DIR) / "tests" / "fixtures" / name;
}

struct Ones : torch::data::Dataset<Ones> {
  Example get(std::size_t /*index*/) override { return {torch::ones({2}), torch::tensor(1)}; }
  std::optional<std::size_t> size() const override { return 20; }
};

TEST(Fixtures, ACheckpointOfFormat1LoadsWhole) {
  const Job job(layout(2, 1, 5).on_notice([](const std::string& /*another_machine*/) {}));
  DetDDP ddp(job,
             [] { return nn::Sequential(nn::Linear(2, 2), nn::BatchNorm1d(2), nn::Dropout()); });
  torch::optim::Adam optimizer(ddp.parameters());
  auto loader =
      make_data_loader(Ones().map(torch::data::transforms::Stack<>()), DetSampler(job, 20, 4));
  std::int64_t number = 0;
  double real = 0;
  std::string text;
  Generator own({});
  at::Tensor sparse;
  Checkpoint checkpoint(job);
  checkpoint.require("data", "ones").add(ddp).add(optimizer).add(loader);
  checkpoint.add(number, "number")
      .add(real, "real")
      .add(text, "text")
      .add(own, "own")
      .add(sparse, "sparse");
  checkpoint.load(fixture("format-1.safetensors"));

  EXPECT_EQ(digest(*ddp.module(), optimizer), "a59d233d051e8f762d3ac724844106c9");
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.25);
  EXPECT_EQ(ddp.steps(), 3);
  EXPECT_EQ(loader.position(), (DataPosition{1, 3}));
  EXPECT_EQ(std::tie(number, real, text), std::tuple(-7, 0.1, "caf\xc3\xa9"));
  EXPECT_EQ(own, Generator({1, 2, 3, 4}));
  EXPECT_TRUE(same_bits(sparse.to_dense(), torch::eye(2)));
}

TEST(Fixtures, ATraceOfFormat1ReadsWhole) {
  const ScratchFolder folder;
  std::string changed = read_file(fixture("format-1.jsonl"));
  changed.insert(changed.rfind(R"("loss":{"0":")") + 13, "9");
  write_file(folder.path() / "changed", changed);

  cli::TraceDiff diff = cli::diff_traces(fixture("format-1.jsonl"), fixture("format-1.jsonl"));
  EXPECT_EQ(diff.same_calls, 4);
  EXPECT_EQ(diff.facts[0].by_kind["recipe"]["seed"], "5");
  diff = cli::diff_traces(fixture("format-1.jsonl"), folder.path() / "changed");
  EXPECT_TRUE(mentions(diff.text(), {"step 2, loss, rank 0"}));
}

}  // namespace
}  // namespace detddp::test
