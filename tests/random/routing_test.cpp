#include <ATen/CPUGeneratorImpl.h>

#include <future>
#include <thread>

#include "support/checks.h"

namespace detddp::test {
namespace {

namespace nn = torch::nn;
namespace F = nn::functional;

at::Tensor global_state() { return at::detail::getDefaultCPUGenerator().get_state(); }

struct NoisyBackward : torch::autograd::Function<NoisyBackward> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/,
                            const at::Tensor& input) {
    return input.clone();
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients[0] + torch::randn_like(gradients[0])};
  }
};

template <typename Module>
at::Tensor with_fixed_weights(Module module, const std::function<at::Tensor(Module&)>& use) {
  for (const at::Tensor& parameter : module->parameters()) {
    parameter.detach().copy_(torch::arange(parameter.numel()).sin().view(parameter.sizes()));
  }
  return use(module);
}

std::map<std::string, std::function<at::Tensor()>> random_calls() {
  const auto ramp = [] { return torch::linspace(-1, 1, 512).view({4, 4, 4, 8}); };
  return {
      {"dropout", [=] { return nn::Dropout()(ramp()); }},
      {"dropout in place", [=] { return nn::Dropout(nn::DropoutOptions().inplace(true))(ramp()); }},
      {"dropout2d", [=] { return nn::Dropout2d()(ramp()); }},
      {"alpha dropout", [=] { return nn::AlphaDropout()(ramp()); }},
      {"feature alpha dropout", [=] { return nn::FeatureAlphaDropout()(ramp()); }},
      {"rrelu", [=] { return nn::RReLU()(ramp()); }},
      {"gumbel softmax", [=] { return F::gumbel_softmax(ramp()); }},
      {"attention",
       [=] { return at::scaled_dot_product_attention(ramp(), ramp(), ramp(), {}, 0.5); }},
      {"transformer layer",
       [=] {
         return with_fixed_weights<nn::TransformerEncoderLayer>(
             nn::TransformerEncoderLayer(
                 nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(8)),
             [=](auto& layer) { return layer(ramp()[0]); });
       }},
      {"lstm",
       [=] {
         return with_fixed_weights<nn::LSTM>(
             nn::LSTM(nn::LSTMOptions(8, 8).num_layers(2).dropout(0.5)),
             [=](auto& lstm) { return std::get<0>(lstm(ramp()[0])); });
       }},
      {"linear", [] { return nn::Linear(8, 8)->weight; }},
      {"orthogonal", [] { return nn::init::orthogonal_(torch::empty({8, 8})); }},
      {"sparse init", [] { return nn::init::sparse_(torch::empty({8, 8}), 0.5); }},
      {"multinomial", [] { return torch::ones({50}).multinomial(20, /*replacement=*/true); }},
      {"multinomial without replacement", [] { return torch::ones({50}).multinomial(20); }},
      {"poisson", [] { return torch::poisson(torch::full({50}, 9.0)); }},
      {"complex normal", [] { return torch::randn({50}, torch::kComplexFloat); }},
      {"backward",
       [=] {
         const at::Tensor input = ramp().requires_grad_();
         NoisyBackward::apply(input).sum().backward();
         return input.grad();
       }},
      {"inference mode", [=] {
         const c10::InferenceMode inference;
         return torch::dropout(ramp(), 0.5, true);
       }}};
}

TEST(RandomScope, UnmodifiedCallsFollowTheKeyAndNeverTakeTheGlobalLock) {
  const at::Tensor before = global_state();
  at::Generator global = at::detail::getDefaultCPUGenerator();
  {
    const std::scoped_lock held(global.mutex());
    for (const auto& [name, call] : random_calls()) {
      const auto under = [&](std::uint64_t rank) {
        const RandomScope scope(StreamKey{.rank = rank});
        return call();
      };
      EXPECT_TRUE(same_bits(under(1), under(1))) << name;
      EXPECT_FALSE(same_bits(under(1), under(2))) << name;
    }
  }
  EXPECT_TRUE(same_bits(global_state(), before));
}

TEST(RandomScope, OutsideAScopeLibTorchIsUnchanged) {
  {
    const RandomScope installs_the_hooks(StreamKey{});
  }
  const at::Generator reference = at::detail::createCPUGenerator(3);
  torch::manual_seed(3);
  EXPECT_TRUE(same_bits(torch::randn({40}), torch::randn({40}, reference)));
  EXPECT_TRUE(same_bits(torch::dropout(torch::ones({40}, torch::requires_grad()), 0.5, true),
                        torch::empty({40}).bernoulli_(0.5, reference) * 2));
}

TEST(RandomScope, AnExplicitGeneratorIsHonoured) {
  const at::Tensor expected = torch::rand({9}, at::detail::createCPUGenerator(5));
  const RandomScope scope(StreamKey{});
  EXPECT_TRUE(same_bits(torch::rand({9}, at::detail::createCPUGenerator(5)), expected));
  EXPECT_EQ(scope.generator().draws(), 0);
}

TEST(RandomScope, ScopesNestAndMayEndOutOfOrder) {
  Generator outer({1});
  auto first = std::make_unique<RandomScope>(outer);
  auto second = std::make_unique<RandomScope>(StreamKey{2});
  {
    const RandomScope third(StreamKey{3});
    torch::rand({1});
    second.reset();
    EXPECT_EQ(current_generator().key().seed, 3);
  }
  EXPECT_EQ(outer.draws(), 0);
  torch::rand({1000});
  EXPECT_EQ(outer.draws(), 1);
}

TEST(RandomScope, InPlaceDrawsKeepAutogradsBookkeeping) {
  const RandomScope scope(StreamKey{});
  const at::Tensor saved = torch::ones({3}, torch::requires_grad()).exp();
  saved.detach().uniform_();
  EXPECT_TRUE(refused<c10::Error>([&] { saved.sum().backward(); }, {"inplace"}));
}

TEST(RandomScope, EightThreadsEqualTheirSerialRunsBesideAGlobalUser) {
  const auto work = [](std::uint64_t rank) {
    const RandomScope scope(StreamKey{.rank = rank});
    at::Tensor total = torch::zeros({256});
    for (int i = 0; i < 100; ++i) {
      total += torch::dropout(torch::randn({256}), 0.5, true) + torch::poisson(torch::ones({256}));
    }
    return total;
  };
  const std::jthread global_user([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      torch::rand({64});
    }
  });
  std::vector<std::future<at::Tensor>> threads(8);
  for (std::size_t rank = 0; rank < threads.size(); ++rank) {
    threads[rank] = std::async(std::launch::async, work, rank);
  }
  for (std::size_t rank = 0; rank < threads.size(); ++rank) {
    EXPECT_TRUE(same_bits(threads[rank].get(), work(rank)));
  }
}

}  // namespace
}  // namespace detddp::test
