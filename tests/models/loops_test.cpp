// Training loops that are more than one model and one optimizer step.

#include <sstream>

#include "models/harness.h"

namespace detddp::test {
namespace {

// Wasserstein's, with a gradient penalty. `noise` is [rows, kFeatures + 1].
template <typename Generate, typename Judge>
at::Tensor critic_loss(Generate& generator, Judge& critic, const at::Tensor& real,
                       const at::Tensor& noise) {
  const at::Tensor fake = generator->forward(noise.narrow(1, 0, kFeatures)).detach();
  const at::Tensor between =
      real.lerp(fake, noise.narrow(1, kFeatures, 1).sigmoid()).requires_grad_();
  const at::Tensor slope =
      torch::autograd::grad({critic->forward(between).sum()}, {between}, {}, true, true)[0];
  return (critic->forward(fake).square() - critic->forward(real)).mean() +
         (slope.norm(2, 1) - 1).square().mean();
}

nn::Sequential make_generator() {
  return nn::Sequential(nn::Linear(kFeatures, 9), nn::Tanh(), nn::Linear(9, kFeatures));
}

TEST(Loops, AGanWithAGradientPenalty) {
  expect_one_digest([](const Job& job) {
    DetDDP generator(job, make_generator);
    DetDDP critic(job, plain_net);
    torch::optim::Adam generator_optimizer(generator.parameters());
    torch::optim::RMSprop critic_optimizer(critic.parameters());
    for (int step = 0; step < 3; ++step) {
      const auto batch = make_batch(job, kBatch, fixed_examples);
      critic_optimizer.zero_grad();
      critic.forward_backward(batch, [&](auto& replica, const Example& shard) {
        auto own = replica.local(generator);
        return critic_loss(own, replica, shard.data,
                           torch::randn({shard.data.size(0), kFeatures + 1}));
      });
      critic.step(critic_optimizer);
      generator_optimizer.zero_grad();
      generator.forward_backward(batch, [&](auto& replica, const Example& shard) {
        return -replica.local(critic)
                    ->forward(replica->forward(torch::randn_like(shard.data)))
                    .mean();
      });
      generator.step(generator_optimizer);
    }
    return digest(*generator.module(), generator_optimizer) +
           digest(*critic.module(), critic_optimizer);
  });

  const Job job(layout(5, 2));
  DetDDP generator(job, make_generator);
  DetDDP critic(job, plain_net);
  nn::Sequential plain_generator = generator.module();
  nn::Sequential plain_critic = plain_net();
  copy_state(*critic.module(), *plain_critic);
  const at::Tensor real = torch::randn({kBatch, kFeatures});
  const at::Tensor noise = torch::randn({kBatch, kFeatures + 1});
  critic.forward_backward(scatter(job, real, noise), [&](auto& replica, const Example& shard) {
    auto own = replica.local(generator);
    return critic_loss(own, replica, shard.data, shard.target);
  });
  critic_loss(plain_generator, plain_critic, real, noise).backward();
  EXPECT_TRUE(same_gradients(*critic.module(), *plain_critic, 1e-5));
}

// `loop(model, backward)` trains a model, given a function that adds the fixed batch's gradient.
// It returns the tensors to compare.
using Backward = std::function<at::Tensor()>;
void expect_like_plain(
    const std::function<std::vector<at::Tensor>(nn::Sequential&, const Backward&)>& loop) {
  const auto wrapped = [&](const Job& job) {
    nn::Sequential model = plain_net();
    DetDDP ddp(job, model);
    return loop(model, [&] {
      return ddp.forward_backward(make_batch(job, kBatch, fixed_examples), kClassify);
    });
  };
  expect_one_digest([&](const Job& job) { return digest(wrapped(job)); });
  const std::vector<at::Tensor> ours = wrapped(Job(layout(5, 2)));

  const Job same_initial_weights(layout(1, 1));
  nn::Sequential model = plain_net();
  const std::vector<at::Tensor> plain = loop(model, [&] {
    at::Tensor loss = kClassify(model, fixed_examples({0, kBatch}));
    loss.backward();
    return loss;
  });
  for (std::size_t index = 0; index < plain.size(); ++index) {
    EXPECT_TRUE(close_to(ours[index], plain[index], 1e-4)) << index;
  }
}

TEST(Loops, FreezingLoadingEditingAndAveragingInMidRun) {
  expect_like_plain([](nn::Sequential& model, const Backward& backward) {
    std::stringstream first_weights;
    torch::save(model, first_weights);
    const auto average = model->clone();
    torch::optim::SGD optimizer(model->parameters(), 0.1);
    for (int step = 0; step < 8; ++step) {
      model->parameters()[0].set_requires_grad(step % 3 != 1);
      if (step == 3) {
        torch::load(model, first_weights);
      }
      optimizer.zero_grad();
      backward();
      EXPECT_EQ(model->parameters()[0].grad().defined(), step % 3 != 1);
      optimizer.step();
      const torch::NoGradGuard no_grad;
      model->parameters()[2].clamp_(-0.1, 0.1);
      for (std::size_t index = 0; index < 4; ++index) {
        average->parameters()[index].lerp_(model->parameters()[index], step == 0 ? 1 : 0.3);
      }
    }
    return average->parameters();
  });
}

TEST(Loops, LbfgsWithItsClosure) {
  expect_like_plain([](nn::Sequential& model, const Backward& backward) {
    torch::optim::LBFGS optimizer(
        model->parameters(),
        torch::optim::LBFGSOptions(0.5).max_iter(4).line_search_fn("strong_wolfe"));
    optimizer.step([&] {
      optimizer.zero_grad();
      return backward();
    });
    return model->parameters();
  });
}

}  // namespace
}  // namespace detddp::test
