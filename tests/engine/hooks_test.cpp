#include <torch/csrc/autograd/function_hook.h>

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

// Keeps the `.grad` of each call.
struct Recorder : torch::autograd::PostAccumulateGradHook {
  explicit Recorder(std::vector<at::Tensor>& into) : seen(&into) {}
  void operator()(const at::Tensor& leaf) override { seen->push_back(leaf.grad().clone()); }

  std::vector<at::Tensor>* seen;
};

TEST(PostAccumulateHooks, FireOnceWithTheWholeGradientInEveryFormAndWithOrWithoutCopies) {
  const Job job(layout(5, 2).on_notice([](const std::string& /*no_copies*/) {}));
  std::vector<at::Tensor> seen;
  const auto make = [&] {
    auto net = std::make_shared<Custom>(plain_net(), [](Custom& self, const at::Tensor& input) {
      return self.parts->forward(input);
    });
    torch::autograd::impl::set_post_acc_grad_hooks(net->parameters().front(),
                                                   std::make_unique<Recorder>(seen));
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

}  // namespace
}  // namespace detddp::test
