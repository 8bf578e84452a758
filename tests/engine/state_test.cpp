// State that a forward changes.

#include "support/programs.h"
#include "support/reference.h"

namespace detddp::test {
namespace {

struct PowerIterationImpl : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor next = weight.detach().mv(u);
    u = next / next.norm();
    return x.mm(weight / weight.mv(u).norm());
  }

  at::Tensor weight = register_parameter("weight", torch::randn({kFeatures, kFeatures}));
  at::Tensor u = register_buffer("u", torch::randn({kFeatures}));
};
TORCH_MODULE(PowerIteration);

nn::Sequential spectral_net() { return nn::Sequential(PowerIteration(), nn::Tanh()); }

TEST(State, ABufferThatIsAssignedInForwardOrBetweenStepsIsKept) {
  std::set<std::string> digests;
  for (const auto& [threads, has_copies] : {std::pair{1, true}, {4, true}, {1, false}}) {
    Notices notices;
    const Job job(notices.of(layout(4, threads)));
    nn::Sequential plain = twin_from(spectral_net);
    DetDDP ddp = has_copies ? DetDDP(job, spectral_net) : DetDDP(job, spectral_net());
    auto& layer = ddp.module()->at<PowerIterationImpl>(0);
    auto& plain_layer = plain->at<PowerIterationImpl>(0);
    EXPECT_TRUE(trains_like(job, ddp, plain));
    const at::Tensor ones = torch::ones({kFeatures});
    plain_layer.u = layer.u = ones;
    EXPECT_TRUE(trains_like(job, ddp, plain));
    EXPECT_EQ(ones.sum().item<int>(), kFeatures);

    const at::Tensor x = torch::randn({8, kFeatures});
    ddp.module()->zero_grad();
    plain->zero_grad();
    (ddp.forward(x) * ddp.forward(x)).mean().backward();
    (plain->forward(x) * plain->forward(x)).mean().backward();
    EXPECT_TRUE(same_gradients(*ddp.module(), *plain, 1e-4));
    EXPECT_TRUE(close_to(layer.named_buffers()["u"], plain_layer.u, 1e-5));
    EXPECT_EQ(notices.text, "");
    digests.insert(digest(*ddp.module()));
  }
  EXPECT_EQ(digests.size(), 1);
}

}  // namespace
}  // namespace detddp::test
