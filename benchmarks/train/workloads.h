#pragma once

// benchmarks/peers.py defines the same five in Python.

#include <torch/torch.h>

#include <array>
#include <memory>
#include <string>

namespace bench {

struct Workload {
  static constexpr std::array kNames = {"mlp", "cnn", "gpt", "resnet18", "gpt2"};
  std::string name;

  /// Whether a step takes seconds on a CPU.
  bool is_large() const { return name == "resnet18" || name == "gpt2"; }
  torch::nn::Sequential make_model() const;
  std::unique_ptr<torch::optim::Optimizer> make_optimizer(
      const std::vector<torch::Tensor>& parameters) const;
  /// A random global batch.
  torch::data::Example<> make_batch() const;
};

inline torch::Tensor loss_of(const torch::Tensor& logits, const torch::Tensor& target) {
  return torch::nn::functional::cross_entropy(logits.flatten(0, -2), target.flatten());
}

}  // namespace bench
