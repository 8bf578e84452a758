#include <torch/script.h>

#include "examples/image_files.h"
#include "models/harness.h"

namespace detddp::test {
namespace {

struct TorchScript : testing::Test {
  static void python(const char* script, const std::string& argument) {
    const Outcome outcome =
        run({"python", std::filesystem::path(DETDDP_SOURCE_DIR) / script, argument});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }

  static const ImageFiles& folder() {
    static const ImageFiles files;
    return files;
  }
  static void SetUpTestSuite() { python("tests/models/export_models.py", folder().path()); }
  static torch::jit::Module load(const char* name) {
    return torch::jit::load(folder().path() / name);
  }

  static at::Tensor tokens(Range rows) { return fixed_rows(rows, {5, 7}).argmax(2); }
};

TEST_F(TorchScript, AScriptedModuleWithTiesDropoutAndBatchnormTrains) {
  expect_to_train([] { return load("tagger.pt"); }, tokens,
                  [](auto& model, const at::Tensor& shard) {
                    const auto [logits, pooled] =
                        model->template forward<std::tuple<at::Tensor, at::Tensor>>(shard, 2.0);
                    return nn::functional::cross_entropy(logits, shard.select(1, 0)) +
                           pooled.square().mean();
                  });
}

TEST_F(TorchScript, TheUsersModuleGetsGradientsBuffersAndModesEvenIfItHasRun) {
  expect_one_digest([](const Job& job) {
    torch::jit::Module model = load("tagger.pt");
    for (int call = 0; call < 3; ++call) {
      model.forward({tokens({0, 4}), 2.0});
    }
    DetDDP ddp(job, model);
    EXPECT_EQ(ddp.parameters().size(), ddp.module()->parameters().size() - 1);
    ddp.forward_backward(make_batch(job, kBatch, tokens), [](auto& replica, auto& shard) {
      return replica->run("forward", {shard}, {{"scale", 2.0}})
          .toTupleRef()
          .elements()[0]
          .toTensor()
          .mean();
    });
    ddp.eval();
    EXPECT_FALSE(model.attr("dropout").toModule().is_training());
    model.train();
    model.attr("norm").toModule().eval();
    ddp.forward_backward(make_batch(job, kBatch, tokens), [](auto& replica, auto& shard) {
      return replica->run("forward", {shard, 2.0}).toTupleRef().elements()[0].toTensor().mean();
    });
    const torch::jit::Module norm = model.attr("norm").toModule();
    EXPECT_EQ(norm.attr("num_batches_tracked").toTensor().item<std::int64_t>(), 4);
    return digest({norm.attr("weight").toTensor().grad(), norm.attr("running_var").toTensor()});
  });
}

TEST_F(TorchScript, ATracedModuleTakesTheDropInForm) {
  const Job job(layout(5, 2));
  torch::jit::Module reference = load("traced.pt");
  DetDDP ddp(job, load("traced.pt"));
  ddp.train();
  const auto [data, target] = fixed_examples({0, kBatch});
  nn::functional::cross_entropy(ddp.forward(data), target).backward();
  nn::functional::cross_entropy(reference.forward({data}).toTensor(), target).backward();
  EXPECT_TRUE(same_gradients(*ddp.module(), ScriptAdapter(reference), 1e-5));
}

TEST_F(TorchScript, OneThatAssignsToAnAttributeOrIsEmptyIsRefused) {
  const Job job(layout(5, 2));
  DetDDP ddp(job, load("counter.pt"));
  EXPECT_TRUE(
      refused([&] { ddp.forward_backward(make_batch(job, kBatch, fixed_examples), kClassify); },
              {"\"calls\"", "in place"}));
  EXPECT_TRUE(refused([&] { DetDDP(job, torch::jit::Module()); }, {"torch::jit::load"}));
}

TEST_F(TorchScript, HiddenStateAndForksAreRefused) {
  const Job job(layout(5, 2));
  torch::jit::Module model = load("hoarder.pt");
  DetDDP ddp(job, model);
  const auto step = [&](const char* change) {
    ddp.forward_backward(make_batch(job, kBatch, fixed_examples), [&](auto& replica, auto& shard) {
      return replica->forward(shard.data, change);
    });
  };
  step("nothing");
  for (const char* change : {"history", "average"}) {
    EXPECT_TRUE(refused([&] { step(change); }, {change, "make it a buffer"}));
  }
  model.setattr("best", 1.0);
  EXPECT_TRUE(refused([&] { step("nothing"); }, {"\"best\" was set after wrapping"}));
  EXPECT_TRUE(refused([&] { DetDDP(job, load("forker.pt")); }, {"torch.jit.fork"}));
}

TEST_F(TorchScript, TheFineTuningExampleSavesOneModelOnAnyLayout) {
  const std::string exported = folder().path() / "exported.pt";
  const std::string tuned = folder().path() / "tuned.pt";
  python("examples/fine_tune/export.py", exported);
  const Arguments command = {program("fine_tune"), exported, tuned, folder().path()};
  const Outcome outcome = run(command, {{"DETDDP_THREADS", "1"}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const std::string weights = digest(ScriptAdapter(load("tuned.pt")));
  EXPECT_NE(weights, digest(ScriptAdapter(load("exported.pt"))));
  EXPECT_EQ(run(launched(3, command), {{"DETDDP_THREADS", "2"}}).out, outcome.out);
  EXPECT_EQ(digest(ScriptAdapter(load("tuned.pt"))), weights);
}

}  // namespace
}  // namespace detddp::test
