// A copy computes what the wrapped module would.

#include "support/reference.h"

namespace detddp::test {
namespace {

template <typename Module>
std::shared_ptr<Module> make_module() {
  return std::make_shared<Module>();
}

struct TiedByAView : nn::Module {
  at::Tensor forward(const at::Tensor& x) { return torch::linear(encoder(x) * half, decoder); }

  nn::Linear encoder = register_module("encoder", nn::Linear(kFeatures, 3));
  at::Tensor decoder = encoder->weight.t();
  at::Tensor mask = register_buffer("mask", torch::ones({6}));
  at::Tensor half = mask.narrow(0, 3, 3);
};

TEST(Copies, AStoredViewFollowsItsParameterOrBuffer) {
  Notices notices;
  const Job job(notices.of(layout(4, 2)));
  const auto plain = twin_from(make_module<TiedByAView>);
  DetDDP ddp(job, make_module<TiedByAView>);
  EXPECT_TRUE(trains_like(job, ddp, plain));
  plain->mask[4] = ddp.module()->mask[4] = 0.25;
  EXPECT_TRUE(trains_like(job, ddp, plain));
  EXPECT_EQ(notices.text, "");
}

}  // namespace
}  // namespace detddp::test
