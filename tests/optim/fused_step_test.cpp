#include "support/checks.h"
#include "support/fused_optimizers.h"
#include "support/vector_targets.h"

namespace detddp::test {
namespace {

TEST(FusedStep, TracksLibTorchInFloat64AndSharesItsState) {
  for (const auto& [type, tolerance] : {std::pair(at::kDouble, 1e-13),
                                        {at::kFloat, 1e-5},
                                        {at::kHalf, 3e-2},
                                        {at::kBFloat16, 3e-2}}) {
    for (const MakeOptimizer& make : fused_optimizers()) {
      const Job job(layout(3, 3));
      DetDDP ddp(job, [kind = type] { return std::make_shared<Weights>(kind); });
      Weights reference(at::kDouble);
      copy_state(*ddp.module(), reference);
      const auto ours = make(ddp.parameters());
      const auto stock = make(reference.parameters());
      // Float16 cannot hold the second moment of a small gradient, so it takes one step.
      for (int step = 0; step < (type == at::kHalf ? 1 : 6); ++step) {
        set_gradients(*ddp.module(), step);
        set_gradients(reference, step);
        if (step == 3) {
          ours->step();
        } else {
          ddp.step(*ours);
        }
        stock->step();
      }
      for (const std::size_t index : {0, 2, 3, 4}) {
        EXPECT_TRUE(close_to(ddp.parameters()[index], reference.parameters()[index], tolerance))
            << type << " " << index;
      }
      EXPECT_EQ(ours->state().size(), stock->state().size());
    }
  }
}

TEST(FusedStep, GivesOneResultOnAnyThreadsAndVectorTarget) {
  const auto digest_of = [](const MakeOptimizer& make, at::ScalarType type,
                            const JobOptions& options) {
    const Job job(options);
    DetDDP ddp(job, [&] { return std::make_shared<Weights>(type); });
    const auto optimizer = make(ddp.parameters());
    for (int step = 0; step < 3; ++step) {
      set_gradients(*ddp.module(), step);
      ddp.step(*optimizer);
    }
    return digest(*ddp.module(), *optimizer);
  };
  for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kBFloat16}) {
    for (const MakeOptimizer& make : fused_optimizers()) {
      const std::string expected = digest_of(make, type, layout(3, 1));
      on_every_vector_target([&] { EXPECT_EQ(digest_of(make, type, layout(3, 3)), expected); });
      EXPECT_NE(digest_of(make, type, layout(3, 1, 2)), expected);
    }
  }
}

TEST(FusedStep, AdamFollowsItsStatedFormulaBitForBit) {
  const Job job(layout(3, 1));
  DetDDP ddp(job, [] { return std::make_shared<Weights>(at::kFloat); });
  optim::Adam optimizer(ddp.parameters(), optim::AdamOptions(0.1));
  set_gradients(*ddp.module(), 0);
  const at::Tensor weight = ddp.parameters()[2];
  const at::Tensor expected = weight.detach().clone();
  for (std::int64_t i = 0; i < weight.numel(); ++i) {
    const auto gradient = weight.grad()[i].item<float>();
    const float first = static_cast<float>(1 - 0.9) * gradient;
    const float second = static_cast<float>(1 - 0.999) * (gradient * gradient);
    const float scale = 1e-8F + (static_cast<float>(1 / std::sqrt(1 - 0.999)) * std::sqrt(second));
    expected.data_ptr<float>()[i] += static_cast<float>(-0.1 / (1 - 0.9)) * (first / scale);
  }
  ddp.step(optimizer);
  EXPECT_TRUE(same_bits(weight.detach(), expected));
}

struct HalvingSgd : optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure /*closure*/) override {
    return param_groups()[0].params()[2].detach().mul_(0.5);
  }
};

TEST(FusedStep, OtherOptimizersAndSparseGradientsTakeTheirOwnStep) {
  const Job job(layout(3, 2));
  DetDDP ddp(job, [] { return std::make_shared<Weights>(at::kFloat); });
  Weights reference(at::kFloat);
  for (const MakeOptimizer& make :
       {maker<optim::RMSprop>(optim::RMSpropOptions()), maker<HalvingSgd>(optim::SGDOptions(1)),
        maker<optim::SGD>(optim::SGDOptions(0.3))}) {
    copy_state(*ddp.module(), reference);
    const std::string before = digest(reference);
    for (const nn::Module* module : {&reference, ddp.module().get()}) {
      set_gradients(*module, 0);
      if (const auto probe = make(module->parameters());
          dynamic_cast<optim::SGD*>(probe.get()) != nullptr) {
        module->parameters()[3].mutable_grad() = module->parameters()[3].grad().to_sparse();
      }
    }
    make(reference.parameters())->step();
    ddp.step(*make(ddp.parameters()));
    EXPECT_EQ(digest(*ddp.module()), digest(reference));
    EXPECT_NE(digest(reference), before);
  }
}

TEST(FusedStep, StepsATieOnceAndViewsOfOneMemoryInTurn) {
  const Job job(layout(3, 3));
  DetDDP ddp(job, plain_net);
  const at::Tensor memory = torch::zeros({1 << 20});
  const Tensors views{memory.detach().requires_grad_(), memory.detach().requires_grad_()};
  for (const at::Tensor& view : views) {
    view.mutable_grad() = torch::ones_like(view);
  }
  const at::Tensor earlier_graph = views[0].square().sum();
  optim::SGD optimizer({views[0], views[0], views[1]}, 1);
  ddp.step(optimizer);
  EXPECT_TRUE(same_bits(memory, torch::full_like(memory, -2)));
  optim::RMSprop unfused({views[0], views[0]});
  EXPECT_TRUE(refused([&] { ddp.step(unfused); }, {"ddp.parameters()"}));
  EXPECT_TRUE(refused<c10::Error>([&] { earlier_graph.backward(); }, {"inplace"}));
  EXPECT_TRUE(refused([&] { ddp.accumulate([&] { ddp.step(optimizer); }); }, {"step after it"}));
}

}  // namespace
}  // namespace detddp::test
