#include <torch/script.h>

#include "support/checks.h"
#include "support/models.h"
#include "support/programs.h"
#include "support/safetensors.h"

namespace detddp::test {
namespace {

using Names = std::vector<std::string>;

struct LoadWeights : testing::Test {
  static NamedTensors state_of(const nn::Module& module, const std::string& prefix = "") {
    NamedTensors tensors;
    for (const auto& list : {module.named_parameters(), module.named_buffers()}) {
      for (const auto& named : list) {
        tensors[prefix + named.key()] = named->detach();
      }
    }
    return tensors;
  }

  std::filesystem::path saved(const std::string& bytes,
                              const char* name = "model.safetensors") const {
    write_file(folder.path() / name, bytes);
    return folder.path() / name;
  }

  testing::AssertionResult refuses(const std::filesystem::path& path, Words words,
                                   const LoadOptions& options = {}) const {
    const std::string before = digest(*fresh);
    const auto result = refused([&] { load_weights(fresh, path, options); }, words);
    return digest(*fresh) == before ? result : testing::AssertionFailure() << "it changed";
  }

  ScratchFolder folder;
  nn::Sequential trained = noisy_net();
  nn::Sequential fresh = noisy_net();
  NamedTensors state = state_of(*trained);
};

TEST_F(LoadWeights, AnOrdinaryFileOrItsFolderLoadsWhateverItsMetadata) {
  for (const detail::Json& metadata : {detail::Json(), detail::Json{{"epochs", 3}}}) {
    const auto file = saved(safetensors_bytes(state, metadata));
    for (const auto& path : {file, folder.path()}) {
      fresh = noisy_net();
      ASSERT_NE(digest(*fresh), digest(*trained));
      const LoadResult result = load_weights(*fresh, path);
      EXPECT_EQ(digest(*fresh), digest(*trained));
      EXPECT_TRUE(result.missing.empty() && result.unused.empty());
    }
  }
}

TEST_F(LoadWeights, ValuesTakeTheModulesDtypeAndStrides) {
  const nn::Conv2d layer(nn::Conv2dOptions(3, 4, 2).bias(false));
  layer->weight.set_data(layer->weight.to(torch::MemoryFormat::ChannelsLast));
  const at::Tensor half = torch::randn({4, 3, 2, 2}, torch::kBFloat16);
  load_weights(layer, saved(safetensors_bytes({{"weight", half}})));
  EXPECT_TRUE(same_bits(layer->weight, half.to(torch::kFloat)));
  EXPECT_TRUE(layer->weight.is_contiguous(torch::MemoryFormat::ChannelsLast));
  state["0.bias"] = state["0.bias"].to(torch::kLong);
  EXPECT_TRUE(refuses(saved(safetensors_bytes(state)), {"\"0.bias\" as Long", "Float"}));
}

TEST_F(LoadWeights, StrictRefusesWhatLenientReturns) {
  state["extra"] = torch::ones({1});
  EXPECT_TRUE(refuses(saved(safetensors_bytes(state)), {"\"extra\", which the model lacks"}));
  state.erase("8.bias");
  const auto file = saved(safetensors_bytes(state));
  EXPECT_TRUE(refuses(file, {"no tensor \"8.bias\"", "\"extra\"", "strict(false)"}));
  const at::Tensor bias = fresh->parameters().back().clone();
  const auto [missing, unused] = load_weights(fresh, file, LoadOptions().strict(false));
  EXPECT_EQ(missing, Names{"8.bias"});
  EXPECT_EQ(unused, Names{"extra"});
  EXPECT_TRUE(same_bits(fresh->parameters().back(), bias));
  EXPECT_TRUE(same_bits(fresh->parameters().front(), trained->parameters().front()));
}

TEST_F(LoadWeights, AHeadOfAnotherShapeIsRefusedUnlessSkipped) {
  state["8.weight"] = torch::ones({1000, 24});
  const auto file = saved(safetensors_bytes(state));
  EXPECT_TRUE(refuses(file, {"[1000, 24]", "[3, 24]", "skip"}, LoadOptions().strict(false)));
  EXPECT_TRUE(refuses(saved(safetensors_bytes(state_of(*trained)), "other"), {"no \"FC\" to skip"},
                      LoadOptions().skip({"FC"})));
  EXPECT_TRUE(refuses(file, {"no tensor behind \"net.\"", "\"0.bias\""},
                      LoadOptions().name("net").strict(false)));
  const std::string head = digest(*fresh[8]);
  load_weights(fresh, file, LoadOptions().skip({"8"}));
  EXPECT_EQ(digest(*fresh[8]), head);
  EXPECT_EQ(digest(*fresh[6]), digest(*trained[6]));
}

TEST_F(LoadWeights, TheLongestKeyOfTheNameMapAppliesAndThenTheFunction) {
  state = state_of(*trained, "net.");
  state["net.0b.gamma"] = state.extract("net.2.weight").mapped();
  state["net.00"] = state.extract("net.6.bias").mapped();
  const auto file = saved(safetensors_bytes(state));
  load_weights(
      fresh, file,
      LoadOptions()
          .name_map({{"net.", ""}, {"net.0", "0"}, {"net.0b", "2"}, {"net.00", "6.bias"}})
          .rename([](const std::string& name) { return name == "2.gamma" ? "2.weight" : name; }));
  EXPECT_EQ(digest(*fresh), digest(*trained));
  EXPECT_TRUE(
      refuses(file, {"would both become \"x.weight\""},
              LoadOptions().name_map({{"net.0", "x"}, {"net.8", "x"}, {"net.0.bias", "y"}})));
}

TEST_F(LoadWeights, ATiedWeightNeedsEitherNameAndTwoValuesAreRefused) {
  const nn::Linear twice(nn::LinearOptions(2, 2).bias(false));
  fresh = nn::Sequential(twice, twice);
  const at::Tensor one = torch::ones({2, 2});
  for (const NamedTensors& tensors : std::vector<NamedTensors>{
           {{"0.weight", one}}, {{"1.weight", one}}, {{"0.weight", one}, {"1.weight", one}}}) {
    twice->weight.detach().zero_();
    EXPECT_TRUE(load_weights(fresh, saved(safetensors_bytes(tensors))).missing.empty());
    EXPECT_TRUE(same_bits(twice->weight, one));
  }
  EXPECT_TRUE(refuses(saved(safetensors_bytes({{"0.weight", one * 2}, {"1.weight", one}})),
                      {"different values", "ties"}));
}

TEST_F(LoadWeights, ShardsLoadThroughTheirIndexAndAnIncompleteSetIsRefused) {
  std::array<NamedTensors, 2> shards;
  detail::Json index = {{"metadata", {{"total_size", 1}}}};
  for (const auto& [name, tensor] : state) {
    shards.at(name.size() % 2)[name] = tensor;
    index["weight_map"][name] = name.size() % 2 == 0 ? "a.safetensors" : "b.safetensors";
  }
  const auto with = [&](const std::string& text) {
    return saved(text, "model.safetensors.index.json");
  };
  saved(safetensors_bytes(shards[0]), "a.safetensors");
  EXPECT_TRUE(refuses(with(index.dump()), {"\"b.safetensors\", which is missing"}));
  saved(safetensors_bytes(shards[0]), "b.safetensors");
  EXPECT_TRUE(refuses(with(index.dump()), {"the index puts it there"}));
  saved(safetensors_bytes(shards[1]).substr(0, 100), "b.safetensors");
  EXPECT_TRUE(refuses(with(index.dump()), {"b.safetensors is truncated"}));
  saved(safetensors_bytes(shards[1]), "b.safetensors");
  EXPECT_TRUE(refuses(with(R"({"weight_map":{"x":"../a"}})"), {"own folder"}));
  EXPECT_TRUE(refuses(with(R"({"hidden_size":8})"), {"no \"weight_map\""}));
  EXPECT_TRUE(refuses(with(index.dump().substr(0, 50)), {"not a whole JSON"}));

  with("\xef\xbb\xbf" + index.dump(2) + "\r\n");
  load_weights(fresh, folder.path());
  EXPECT_EQ(digest(*fresh), digest(*trained));
}

TEST_F(LoadWeights, WhatPeopleHaveInPlaceOfTheFileIsNamed) {
  EXPECT_TRUE(refuses(folder.path(), {"no .safetensors file"}));
  EXPECT_TRUE(refuses(saved("version https://example/spec/v1\noid sha256:0\n"), {"git lfs pull"}));
  EXPECT_TRUE(refuses(saved("<!DOCTYPE html><html>"), {"web page"}));
  EXPECT_TRUE(refuses(saved("GGUF\3 and so on"), {"GGUF"}));
  std::string bytes = safetensors_bytes(state);
  EXPECT_TRUE(refuses(saved(bytes.replace(bytes.find("F32"), 3, "F77")), {"\"F77\"", "convert"}));
}

TEST_F(LoadWeights, TorchScriptPointersAndWrappedModelsAreTaken) {
  const at::Tensor value = torch::randn({2, 2});
  const auto file = saved(safetensors_bytes({{"weight", value}}));
  torch::jit::Module script("script");
  script.register_parameter("weight", torch::zeros({2, 2}), false);
  load_weights(script, file);
  EXPECT_TRUE(same_bits(script.attr("weight").toTensor(), value));

  const Job job(layout(3, 2).on_notice([](const std::string& /*built_early*/) {}));
  DetDDP ddp(job, [] { return nn::Linear(nn::LinearOptions(2, 2).bias(false)); });
  load_weights(ddp, file);
  EXPECT_TRUE(same_bits(ddp.forward(torch::eye(2)), value.t()));
  load_weights(ddp.module().ptr(), file, {});
  EXPECT_TRUE(refused([&] { load_weights(nn::Linear(nullptr), file); }, {"empty holder"}));
}

}  // namespace
}  // namespace detddp::test
