#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

using torch::autograd::AutogradContext;
using Block = std::function<at::Tensor(nn::SequentialImpl&, const at::Tensor&)>;

// Checkpointing as people write it by hand, with a backward pass inside the backward pass.
struct Reentrant : torch::autograd::Function<Reentrant> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& input,
                            nn::SequentialImpl* block) {
    ctx->save_for_backward({input});
    ctx->saved_data["block"] = reinterpret_cast<std::int64_t>(block);
    ctx->saved_data["state"] = at::detail::getDefaultCPUGenerator().get_state();
    return block->forward(input);
  }

  static std::vector<at::Tensor> backward(AutogradContext* ctx,
                                          const std::vector<at::Tensor>& gradients) {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const at::Tensor now = generator.get_state();
    generator.set_state(ctx->saved_data["state"].toTensor());
    const torch::AutoGradMode on(true);
    const at::Tensor input = ctx->get_saved_variables()[0].detach().requires_grad_();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    reinterpret_cast<nn::SequentialImpl*>(ctx->saved_data["block"].toInt())
        ->forward(input)
        .backward(gradients[0]);
    generator.set_state(now);
    return {input.grad(), {}};
  }
};

struct TwoBlocks : nn::Module {
  TwoBlocks(nn::Sequential (*make)(), Block how)
      : first(register_module("first", make())),
        second(register_module("second", make())),
        run(std::move(how)) {}

  at::Tensor forward(const at::Tensor& input) {
    return torch::dropout(run(*second, run(*first, input).repeat({1, 2})), 0.2, true);
  }

  nn::Sequential first;
  nn::Sequential second;
  Block run;
};

// The digest of the gradients and buffers after a step of each form.
std::string train_blocks(const JobOptions& options, nn::Sequential (*make)(), const Block& block) {
  const Job job(options);
  DetDDP ddp(job, [&] { return std::make_shared<TwoBlocks>(make, block); });
  const auto [data, target] = random_examples(20);
  ddp.forward_backward(scatter(job, data, target), [](auto& replica, const Example& shard) {
    return Loss::mean(kClassify(replica, shard), replica.rank());
  });
  nn::functional::cross_entropy(ddp.forward(data), target).backward();
  std::string result = digest(*ddp.module());
  for (const at::Tensor& parameter : ddp.parameters()) {
    result += digest(parameter.grad());
  }
  return result;
}

at::Tensor directly(nn::SequentialImpl& block, const at::Tensor& input) {
  return block.forward(input);
}

at::Tensor by_hand(nn::SequentialImpl& block, const at::Tensor& input) {
  return Reentrant::apply(input.requires_grad() ? input : input.detach().requires_grad_(), &block);
}

TEST(Recompute, AHandWrittenFirstBlockGetsItsGradient) {
  EXPECT_EQ(train_blocks(layout(4, 2), plain_net, by_hand),
            train_blocks(layout(4, 1), plain_net, directly));
}

nn::Sequential dropout_net() {
  return nn::Sequential(nn::Linear(kFeatures, 40), nn::Dropout(0.5), nn::Linear(40, kClasses));
}

TEST(Recompute, TheDefaultGeneratorsStateRestoresAReplicasMasks) {
  const std::string expected = train_blocks(layout(4, 1), dropout_net, directly);
  for (const std::int64_t threads : {1, 4}) {
    EXPECT_EQ(train_blocks(layout(4, threads), dropout_net, by_hand), expected);
  }
  EXPECT_NE(train_blocks(layout(4, 1, /*seed=*/2), dropout_net, by_hand), expected);
}

TEST(Recompute, AStateSavedInAScopeIsAlsoAStockState) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor stock = generator.get_state();
  const RandomScope scope(StreamKey{.seed = 3});
  const at::Tensor state = generator.get_state();
  const at::Generator clone = generator.clone();
  const at::Tensor drawn = torch::randn({5});
  EXPECT_FALSE(same_bits(torch::randn({5}), drawn));
  for (const at::Tensor& saved : {state, clone.get_state()}) {
    generator.set_state(saved);
    EXPECT_TRUE(same_bits(torch::randn({5}), drawn));
  }
  at::Generator other = at::detail::createCPUGenerator();
  other.set_state(state);
  EXPECT_TRUE(same_bits(other.get_state(), stock));
}

at::Tensor recomputed(nn::SequentialImpl& block, const at::Tensor& input) {
  return recompute([&block](const at::Tensor& x) { return block.forward(x); }, input);
}

TEST(Recompute, GivesTheBitsOfAPlainCallWithDropoutAndBatchNorm) {
  for (const BatchNormPolicy policy : {BatchNormPolicy::Average, BatchNormPolicy::Sync}) {
    const std::string expected = train_blocks(layout(4, 1).batchnorm(policy), noisy_net, directly);
    for (const std::int64_t threads : {1, 3}) {
      EXPECT_EQ(train_blocks(layout(4, threads).batchnorm(policy), noisy_net, recomputed),
                expected);
    }
  }
}

TEST(Recompute, FreesTheActivations) {
  const at::Tensor weight = torch::ones({3}, torch::requires_grad());
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
  const at::Tensor result = recompute([&] {
    const at::Tensor hidden = weight.exp();
    activations.push_back(hidden.storage().getWeakStorageImpl());
    return hidden.square().sum();
  });
  EXPECT_TRUE(activations.at(0).expired());
  result.backward();
  EXPECT_TRUE(activations.at(1).expired());
  EXPECT_TRUE(close_to(weight.grad(), 2 * (2 * weight).exp(), 1e-6));
}

// Outside a job, nested, under autocast, with a captured activation and every kind of argument.
TEST(Recompute, MatchesPlainLibTorchOnAnAwkwardFunction) {
  const auto gradient = [](const auto& call) {
    torch::manual_seed(1);
    const at::Tensor weight = torch::randn({4, 4}, torch::requires_grad());
    const at::Tensor captured = weight.tanh();
    const auto function = [&](const at::Tensor& x, const at::Tensor& none, double p) {
      const at::Tensor y =
          call([&, p](const at::Tensor& z) { return torch::dropout(z.mm(captured), p, true); }, x);
      return std::tuple(y.mm(weight), none, y.argmax(), x);
    };
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const auto [a, none, index, b] = call(function, weight.sin(), at::Tensor(), 0.5);
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    EXPECT_FALSE(none.defined());
    (a.to(torch::kFloat).sum() + (b * captured).sum() + index).backward();
    return torch::cat({weight.grad().flatten(), torch::rand({4})});
  };
  EXPECT_TRUE(close_to(gradient([](auto f, const auto&... x) { return recompute(f, x...); }),
                       gradient([](auto f, const auto&... x) { return f(x...); }), 1e-2));
}

TEST(Recompute, KeepsASideLossAndRunsAHookOnce) {
  const auto gradients = [](const auto& call) {
    const at::Tensor weight = torch::linspace(1, 2, 3).requires_grad_();
    const at::Tensor input = torch::linspace(-1, 1, 3).requires_grad_();
    weight.register_hook([](const at::Tensor& gradient) { return gradient / 2; });
    at::Tensor side;
    const auto block = [&](const at::Tensor& x) {
      side = (x * weight).square().sum();
      return (x * weight).tanh();
    };
    const at::Tensor output = call(block, input.sin());
    (output.sum() + side).backward();
    return torch::cat({weight.grad(), input.grad()});
  };
  EXPECT_TRUE(close_to(gradients([](auto f, const auto& x) { return recompute(f, x); }),
                       gradients([](auto f, const auto& x) { return f(x); }), 1e-6));
}

struct AssignsInABlock : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    const auto block = [this](const at::Tensor& y) {
      mean = mean.lerp(y.detach().mean(0), 0.5);
      return layer(y - mean).tanh();
    };
    return recomputes ? recompute(block, recompute(block, x)) : block(block(x));
  }

  nn::Linear layer = register_module("layer", nn::Linear(kFeatures, kFeatures));
  at::Tensor mean = register_buffer("mean", torch::zeros({kFeatures}));
  bool recomputes = false;
};

TEST(Recompute, AssignsToABufferOnce) {
  const auto train = [](bool recomputes) {
    const Job job(layout(3, 2));
    DetDDP ddp(
        job, [] { return std::make_shared<AssignsInABlock>(); },
        DetDDPOptions().combine("mean", Combine::Mean));
    ddp.for_each_copy([&](AssignsInABlock& module) { module.recomputes = recomputes; });
    const auto [data, target] = random_examples(9);
    ddp.forward_backward(scatter(job, data, target), [](auto& replica, const Example& shard) {
      return replica->forward(shard.data).mean();
    });
    ddp.forward(data).mean().backward();
    return torch::cat({ddp.module()->mean, ddp.module()->layer->bias.grad()});
  };
  EXPECT_TRUE(close_to(train(true), train(false), 1e-6));
}

TEST(Recompute, RefusesAFunctionThatChangesAndASecondDerivative) {
  const at::Tensor weight = torch::ones({3}, torch::requires_grad());
  int calls = 0;
  EXPECT_TRUE(refused([&] { recompute([&] { return weight.sum() * ++calls; }).backward(); },
                      {"another result the second time"}));
  EXPECT_TRUE(refused(
      [&] { recompute([&] { return weight.sum(); }).backward({}, true, /*create_graph=*/true); },
      {"no second derivative"}));
  EXPECT_TRUE(refused([&] { recompute([](const at::Tensor& x) { return x.relu_(); }, weight * 2); },
                      {"wrote to an argument in place"}));
}

}  // namespace
}  // namespace detddp::test
