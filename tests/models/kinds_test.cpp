// The kinds of module, batch and dtype that people have.

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "models/harness.h"

namespace detddp::test {
namespace {

struct TwoTowers : nn::Cloneable<TwoTowers> {
  TwoTowers() { TwoTowers::reset(); }
  void reset() override {
    left = register_module("left", plain_net());
    right = register_module("right", nn::Linear(2, kClasses));
    right->to(at::kDouble);
  }
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& first, const at::Tensor& second) {
    return {torch::dropout(left->forward(first), 0.2, is_training()), right(second)};
  }
  nn::Sequential left;
  nn::Linear right = nullptr;
};

struct Pairs {
  at::Tensor first;
  at::Tensor second;
};

Pairs fixed_pairs(Range rows) {
  return {fixed_rows(rows, {kFeatures}), fixed_rows(rows, {2}).to(at::kDouble)};
}

TEST(ModelKinds, ASequential) { expect_to_train(plain_net, fixed_examples, kClassify); }

TEST(ModelKinds, APlainModuleOfMixedDtypesWithSeveralInputsAndOutputsOnAStructOfTheUsers) {
  expect_to_train([] { return std::make_shared<TwoTowers>(); }, fixed_pairs,
                  [](auto& model, const Pairs& shard) {
                    const auto [first, second] = model->forward(shard.first, shard.second);
                    return (first - second).square().mean();
                  });
}

TEST(ModelKinds, AnAnyModule) {
  expect_to_train([] { return nn::AnyModule(std::make_shared<TwoTowers>()); }, fixed_pairs,
                  [](auto& model, const Pairs& shard) {
                    const auto [first, second] =
                        model->template forward<std::tuple<at::Tensor, at::Tensor>>(shard.first,
                                                                                    shard.second);
                    return (first - second).square().mean();
                  });
}

TEST(ModelKinds, AnLstmWithDropoutOnSequencesOfDifferentLengths) {
  const auto sequences = [](Range rows) {
    std::vector<at::Tensor> shard;
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      shard.push_back(fixed_rows({row, row + 1}, {9, 4})[0].narrow(0, 0, 1 + (row * 5 % 9)));
    }
    return shard;
  };
  expect_to_train(
      [] { return nn::LSTM(nn::LSTMOptions(4, 6).num_layers(2).dropout(0.3)); }, sequences,
      [](auto& model, const std::vector<at::Tensor>& shard) {
        const auto packed = nn::utils::rnn::pack_sequence(shard, /*enforce_sorted=*/false);
        const auto state = std::get<1>(model->forward_with_packed_input(packed));
        return std::get<0>(state)[1].square().mean();
      });
}

TEST(ModelKinds, ASparseEmbedding) {
  expect_to_train(
      [] {
        return nn::Sequential(nn::Embedding(nn::EmbeddingOptions(9, 4).sparse(true)), nn::Flatten(),
                              nn::Linear(20, kClasses));
      },
      [](Range rows) {
        return Example(fixed_rows(rows, {5, 9}).argmax(2), fixed_examples(rows).target);
      },
      kClassify);
}

TEST(ModelKinds, DoubleAndBfloat16Parameters) {
  for (const auto& entry : {std::pair(at::kDouble, 1e-13), {at::kBFloat16, 3e-2}}) {
    const auto make = [&] {
      nn::Sequential model = plain_net();
      model->to(entry.first);
      return model;
    };
    expect_to_train(
        make, fixed_examples,
        [&](auto& model, const Example& shard) {
          return kClassify(model, {shard.data.to(entry.first), shard.target});
        },
        entry.second);
  }
}

TEST(ModelKinds, ChannelsLastConvolutions) {
  const auto make = [] {
    nn::Conv2d convolution(3, 8, 3);
    convolution->weight.set_data(convolution->weight.to(at::MemoryFormat::ChannelsLast));
    return nn::Sequential(convolution, nn::BatchNorm2d(8), nn::Dropout2d(0.2), nn::Flatten(),
                          nn::Linear(72, kClasses));
  };
  expect_to_train(
      make,
      [](Range rows) {
        return Example(fixed_rows(rows, {3, 5, 5}).to(at::MemoryFormat::ChannelsLast),
                       fixed_examples(rows).target);
      },
      kClassify);
}

TEST(ModelKinds, UnderAutocast) {
  at::autocast::set_autocast_enabled(at::kCPU, true);
  at::autocast::set_autocast_cache_enabled(false);
  const auto restore = c10::make_scope_exit([] {
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::set_autocast_cache_enabled(true);
  });
  expect_to_train(
      plain_net, fixed_examples,
      [](auto& model, const Example& shard) {
        const at::Tensor logits = model->forward(shard.data);
        EXPECT_EQ(logits.scalar_type(), at::kBFloat16);
        return nn::functional::cross_entropy(logits, shard.target);
      },
      3e-2);
}

}  // namespace
}  // namespace detddp::test
