#pragma once

// Small models and data that many tests share.

#include <detddp/detddp.h>
#include <torch/torch.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace detddp::test {

namespace nn = torch::nn;
using Example = torch::data::Example<>;

inline constexpr std::int64_t kFeatures = 6;
inline constexpr std::int64_t kClasses = 3;

inline JobOptions layout(std::int64_t replicas, std::int64_t threads, std::uint64_t seed = 1) {
  return JobOptions(seed, replicas).threads(threads);
}

/// Without dropout or batchnorm, so that plain LibTorch on the whole batch is a reference.
nn::Sequential plain_net();
/// With both.
nn::Sequential noisy_net();

/// From the current random stream.
Example random_examples(std::int64_t count);

/// The mean cross-entropy of a shard.
inline constexpr auto kClassify = [](auto& replica, const Example& shard) {
  return nn::functional::cross_entropy(replica->forward(shard.data), shard.target);
};

/// Trains `noisy_net` on noisy data, whose epochs end in a batch with uneven shards, and
/// evaluates it. Returns the digest of its state, losses and metrics.
std::string train_noisy_net(const Job& job, std::int64_t workers, std::int64_t epochs = 2);

/// A module of the layers in `parts`, whose forward is any function of them. It has no clone().
struct Custom : nn::Module {
  using Forward = std::function<at::Tensor(Custom&, const at::Tensor&)>;

  Custom(const nn::Sequential& layers, Forward function)
      : parts(register_module("parts", layers)), body(std::move(function)) {}

  at::Tensor forward(const at::Tensor& input) { return body(*this, input); }
  at::Tensor layer(std::size_t index, const at::Tensor& input) {
    return (parts->begin() + static_cast<std::ptrdiff_t>(index))->forward(input);
  }

  nn::Sequential parts;
  Forward body;
};

/// Gives `to` the parameters and buffers of `from`, converted to its own dtypes.
void copy_state(const nn::Module& from, nn::Module& to);

}  // namespace detddp::test
