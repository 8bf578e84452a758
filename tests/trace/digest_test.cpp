#include <set>

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

TEST(Digest, SeesDtypeShapeAndEveryBitButNotStrides) {
  const at::Tensor zeros = torch::zeros({2, 3});
  const std::set<std::string> digests = {digest(zeros), digest(-zeros), digest(zeros.view({3, 2})),
                                         digest(zeros.view(torch::kInt)),
                                         digest({zeros, at::Tensor()})};
  EXPECT_EQ(digests.size(), 5);
  const at::Tensor ramp = torch::arange(6).view({2, 3});
  EXPECT_EQ(digest(ramp.t().contiguous().t()), digest(ramp));
}

template <typename Optimizer>
void expect_state_counts() {
  const auto digest_after = [](double scale) {
    const Job job(layout(1, 1));
    nn::Sequential model = plain_net();
    const nn::Sequential bystander = plain_net();
    Optimizer optimizer(model->parameters(), 0.1);
    const Example whole = random_examples(4);
    optimizer.step([&] {
      optimizer.zero_grad();
      at::Tensor loss = kClassify(model, whole) * scale;
      loss.backward();
      return loss;
    });
    return digest(*bystander, optimizer);
  };
  EXPECT_EQ(digest_after(1), digest_after(1));
  EXPECT_NE(digest_after(1), digest_after(2));
}

TEST(Digest, CoversTheStateOfStockOptimizers) {
  expect_state_counts<torch::optim::Adam>();
  expect_state_counts<torch::optim::AdamW>();
  expect_state_counts<torch::optim::RMSprop>();
  expect_state_counts<torch::optim::Adagrad>();
  expect_state_counts<torch::optim::LBFGS>();
}

}  // namespace
}  // namespace detddp::test
