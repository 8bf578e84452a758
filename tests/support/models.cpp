#include "support/models.h"

namespace detddp::test {
namespace {

constexpr std::size_t kSamples = 87;

struct NoisyData : torch::data::Dataset<NoisyData> {
  Example get(std::size_t index) override {
    const auto label = static_cast<std::int64_t>(index) % kClasses;
    return {torch::randn({kFeatures}) + label, torch::tensor(label)};
  }
  std::optional<std::size_t> size() const override { return kSamples; }
};

}  // namespace

nn::Sequential plain_net() {
  return nn::Sequential(nn::Linear(kFeatures, 40), nn::Tanh(), nn::Linear(40, kClasses));
}

nn::Sequential noisy_net() {
  return nn::Sequential(nn::Linear(kFeatures, 48),
                        nn::Unflatten(1, std::vector<std::int64_t>{12, 4}), nn::BatchNorm1d(12),
                        nn::Flatten(), nn::ReLU(), nn::Dropout(0.3), nn::Linear(48, 24), nn::Tanh(),
                        nn::Linear(24, kClasses));
}

Example random_examples(std::int64_t count) {
  return {torch::randn({count, kFeatures}), torch::randint(kClasses, {count}, torch::kLong)};
}

std::string train_noisy_net(const Job& job, std::int64_t workers, std::int64_t epochs) {
  DetDDP ddp(job, noisy_net);
  // The last batch has 3 samples.
  auto loader = make_data_loader(NoisyData().map(torch::data::transforms::Stack<>()),
                                 DetSampler(job, kSamples, 21), LoaderOptions().workers(workers));
  torch::optim::Adam optimizer(ddp.parameters(), 1e-2);
  std::vector<at::Tensor> results;
  for (std::int64_t epoch = 0; epoch < epochs; ++epoch) {
    for (auto& batch : loader.epoch(epoch)) {
      optimizer.zero_grad();
      results.push_back(ddp.forward_backward(batch, kClassify));
      nn::utils::clip_grad_norm_(ddp.parameters(), 0.5);
      optimizer.step();
    }
  }
  const Metrics metrics = ddp.evaluate(loader.epoch(0), [](auto& replica, const Example& shard) {
    replica.record("loss", kClassify(replica, shard));
  });
  results.push_back(metrics.sum("loss"));
  return digest(*ddp.module(), optimizer) + digest(results);
}

void copy_state(const nn::Module& from, nn::Module& to) {
  const torch::NoGradGuard no_grad;
  for (const auto& parameter : from.named_parameters()) {
    to.named_parameters()[parameter.key()].copy_(parameter.value());
  }
  for (const auto& buffer : from.named_buffers()) {
    to.named_buffers()[buffer.key()].copy_(buffer.value());
  }
}

}  // namespace detddp::test
