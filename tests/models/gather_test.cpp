#include "models/harness.h"

namespace detddp::test {
namespace {

const DetDDPOptions& gathering() {
  static const auto options = DetDDPOptions().gathers(true);
  return options;
}

at::Tensor contrast(const at::Tensor& queries, const at::Tensor& keys, Range rows) {
  return nn::functional::cross_entropy(queries.mm(keys.t()), torch::arange(rows.begin, rows.end));
}

at::Tensor contrast_shard(Replica<nn::SequentialImpl>& replica, const Example& shard) {
  const at::Tensor first = replica->forward(shard.data);
  const at::Tensor second = replica->forward(shard.data.flip(1));
  const at::Tensor all_first = replica.gather(first);
  const at::Tensor all_second = replica.gather(second);
  return contrast(first, all_second, replica.rows()) + contrast(second, all_first, replica.rows());
}

TEST(Gather, AContrastiveLossHasTheWholeBatchsGradientAlsoWithEmptyShards) {
  for (const std::int64_t size : {kBatch, std::int64_t{3}}) {
    const Job job(layout(5, 2));
    DetDDP ddp(job, plain_net, gathering());
    const at::Tensor loss =
        ddp.forward_backward(make_batch(job, size, fixed_examples), contrast_shard);

    nn::Sequential reference = plain_net();
    copy_state(*ddp.module(), *reference);
    const at::Tensor first = reference->forward(fixed_examples({0, size}).data);
    const at::Tensor second = reference->forward(fixed_examples({0, size}).data.flip(1));
    const at::Tensor expected =
        contrast(first, second, {0, size}) + contrast(second, first, {0, size});
    expected.backward();
    EXPECT_TRUE(close_to(loss, expected, 1e-6));
    EXPECT_TRUE(same_gradients(*ddp.module(), *reference, 1e-5));
  }
}

TEST(Gather, HasOneDigestAndLeavesBatchnormLocal) {
  expect_one_digest([](const Job& job) {
    DetDDP ddp(job, noisy_net, gathering());
    torch::optim::Adam optimizer(ddp.parameters());
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      ddp.forward_backward(make_batch(job, kBatch, fixed_examples), contrast_shard);
      ddp.step(optimizer);
    }
    return digest(*ddp.module(), optimizer);
  });
  const auto loss_with = [](const DetDDPOptions& options) {
    const Job job(layout(5, 2));
    return DetDDP(job, noisy_net, options)
        .forward_backward(make_batch(job, kBatch, fixed_examples), kClassify);
  };
  EXPECT_TRUE(same_bits(loss_with(gathering()), loss_with({})));
}

TEST(Gather, AReplicaWhoseLossCountsForNothingStillGetsTheOthersGradient) {
  const Job job(layout(5, 2));
  DetDDP ddp(job, plain_net, gathering());
  ddp.forward_backward(make_batch(job, kBatch, fixed_examples), [](auto& replica, auto& shard) {
    const at::Tensor logits = replica.gather(replica->forward(shard.data));
    return Loss::mean(nn::functional::cross_entropy(logits, replica.gather(shard.target)),
                      replica.rank() == 1 ? 1 : 0);
  });
  nn::Sequential reference = plain_net();
  copy_state(*ddp.module(), *reference);
  kClassify(reference, fixed_examples({0, kBatch})).backward();
  EXPECT_TRUE(same_gradients(*ddp.module(), *reference, 1e-5));
}

TEST(Gather, MisuseIsRefusedAndNobodyHangs) {
  const Job job(layout(5, 2));
  DetDDP plain(job, plain_net);
  DetDDP ddp(job, plain_net, gathering());
  const auto batch = make_batch(job, kBatch, fixed_examples);
  using Change = std::function<void(Replica<nn::SequentialImpl>&, const at::Tensor&)>;
  const auto call = [&](const Change& change) {
    return [&, change] {
      ddp.evaluate(batch, [&](auto& replica, auto& shard) { change(replica, shard.data); });
    };
  };
  EXPECT_TRUE(refused([&] { plain.forward_backward(batch, contrast_shard); }, {"gathers(true)"}));
  EXPECT_TRUE(refused(call([&](auto& replica, auto&) { replica.local(plain); }), {"needs a copy"}));
  EXPECT_TRUE(
      refused(call([](auto& replica, auto& x) { replica.gather(x.sum()); }), {"unsqueeze"}));
  EXPECT_TRUE(refused(call([](auto& replica, auto& x) { replica.gather(x.t()); }),
                      {"rank 3 reached gather 1 of Float rows of shape [2]"}));
  EXPECT_TRUE(refused(
      call([](auto& replica, auto& x) { return replica.rank() != 2 ? replica.gather(x) : x; }),
      {"rank 2 reached its end"}));
  EXPECT_TRUE(ddp.forward_backward(batch, contrast_shard).isfinite().item<bool>());
}

}  // namespace
}  // namespace detddp::test
