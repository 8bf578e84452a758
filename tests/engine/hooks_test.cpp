#include <torch/csrc/autograd/function_hook.h>

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

struct Hook : torch::autograd::PostAccumulateGradHook {
  explicit Hook(std::function<void(const at::Tensor&)> on_call) : call(std::move(on_call)) {}
  void operator()(const at::Tensor& leaf) override { call(leaf); }

  std::function<void(const at::Tensor&)> call;
};

void set_hook(const at::Tensor& parameter, std::function<void(const at::Tensor&)> call) {
  torch::autograd::impl::set_post_acc_grad_hooks(parameter,
                                                 std::make_unique<Hook>(std::move(call)));
}

TEST(PostAccumulateHooks, FireOnceWithTheWholeGradientInEveryFormAndWithOrWithoutCopies) {
  const Job job(layout(5, 2).on_notice([](const std::string& /*no_copies*/) {}));
  std::vector<at::Tensor> seen;
  const auto make = [&] {
    auto net = std::make_shared<Custom>(plain_net(), [](Custom& self, const at::Tensor& input) {
      return self.parts->forward(input);
    });
    set_hook(net->parameters().front(),
             [&](const at::Tensor& leaf) { seen.push_back(leaf.grad().clone()); });
    return net;
  };
  const Example examples = random_examples(17);
  const auto batch = scatter(job, examples.data, examples.target);

  for (DetDDP<Custom>& ddp : std::array{DetDDP(job, make), DetDDP(job, make())}) {
    const auto expect_one_call = [&](const char* form) {
      ASSERT_EQ(seen.size(), 1) << form;
      EXPECT_TRUE(same_bits(std::exchange(seen, {}).front(), ddp.parameters().front().grad()))
          << form;
    };
    ddp.forward_backward(batch, kClassify);
    expect_one_call("forward_backward");
    ddp.accumulate([&] {
      ddp.forward_backward(batch, kClassify);
      ddp.forward_backward(batch, kClassify);
      EXPECT_TRUE(seen.empty());
    });
    expect_one_call("accumulate");
    ddp.forward(examples.data).sum().backward();
    expect_one_call("forward");

    const torch::NoGradGuard no_grad;
    ddp.forward_backward(batch, kClassify);
    EXPECT_TRUE(seen.empty());
  }
}

TEST(PostAccumulateHooks, MayStepAnOptimizerAtTheEndOfAnAccumulation) {
  const auto train = [](bool in_hook) {
    const Job job(layout(5, 2));
    DetDDP ddp(job, plain_net);
    torch::optim::SGD optimizer(ddp.parameters(), 0.1);
    if (in_hook) {
      set_hook(ddp.parameters().front(), [&](const at::Tensor& /*leaf*/) { ddp.step(optimizer); });
    }
    const Example examples = random_examples(17);
    ddp.accumulate(
        [&] { ddp.forward_backward(scatter(job, examples.data, examples.target), kClassify); });
    if (!in_hook) {
      ddp.step(optimizer);
    }
    return digest(*ddp.module());
  };
  EXPECT_EQ(train(true), train(false));
}

}  // namespace
}  // namespace detddp::test
