#pragma once

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {

inline constexpr std::int64_t kBatch = 13;

/// `train(job)` returns a digest. It must be one on three layouts, and another for another seed.
inline void expect_one_digest(const std::function<std::string(const Job&)>& train) {
  const std::string expected = train(Job(layout(5, 1)));
  EXPECT_EQ(train(Job(layout(5, 2).bucket_bytes(1024))), expected);
  EXPECT_EQ(train(Job(layout(5, 5))), expected);
  EXPECT_NE(train(Job(layout(5, 2, /*seed=*/2))), expected);
}

/// Trains the model on three layouts, and compares its gradients in eval mode with plain LibTorch's
/// on the whole batch. `make_shard(rows)` depends on the rows alone. `loss_of` takes anything whose
/// `->` reaches the module, and a shard.
template <typename Make, typename MakeShard, typename LossOf>
void expect_to_train(const Make& make, const MakeShard& make_shard, const LossOf& loss_of,
                     double tolerance = 1e-5) {
  expect_one_digest([&](const Job& job) {
    DetDDP ddp(job, make());
    ddp.train();
    torch::optim::SGD optimizer(ddp.parameters(), 0.05);
    for (int step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      ddp.forward_backward(make_batch(job, kBatch, make_shard), loss_of);
      ddp.step(optimizer);
    }
    return digest(*ddp.module());
  });

  const Job job(layout(5, 2));
  DetDDP ddp(job, make);
  ddp.eval();
  ddp.forward_backward(make_batch(job, kBatch, make_shard), loss_of);
  // The wrapped module is one like any other, and only it is used.
  auto reference = DetDDP(job, make).module();
  copy_state(*ddp.module(), *reference);
  reference->eval();
  loss_of(reference, make_shard(Range{0, kBatch})).backward();
  EXPECT_TRUE(same_gradients(*ddp.module(), *reference, tolerance));
}

/// These rows of one fixed random tensor, whose other sizes are `sizes`.
inline at::Tensor fixed_rows(Range rows, std::vector<std::int64_t> sizes) {
  const RandomScope scope(StreamKey{});
  sizes.insert(sizes.begin(), kBatch);
  return torch::randn(sizes).slice(0, rows.begin, rows.end).clone();
}

inline Example fixed_examples(Range rows) {
  return {fixed_rows(rows, {kFeatures}), torch::arange(rows.begin, rows.end) % kClasses};
}

}  // namespace detddp::test
