#pragma once

// What before.cpp and after.cpp share, which is ordinary LibTorch code.

#include <torch/torch.h>

/// Noisy points, labelled by the cluster that they come from.
struct Points : torch::data::Dataset<Points> {
  torch::data::Example<> get(std::size_t index) override {
    const auto cluster = static_cast<std::int64_t>(index % 2);
    return {torch::randn({2}) + (3 * cluster), torch::tensor(cluster)};
  }
  std::optional<std::size_t> size() const override { return 2000; }
};

inline torch::nn::Sequential make_net() {
  namespace nn = torch::nn;
  return nn::Sequential(nn::Linear(2, 32), nn::ReLU(), nn::Dropout(0.1), nn::Linear(32, 2));
}

inline double accuracy_of(torch::nn::Sequential& model) {
  const torch::Tensor clusters = torch::arange(1000).remainder(2);
  const torch::Tensor points = torch::randn({1000, 2}) + (3 * clusters.unsqueeze(1));
  model->eval();
  return model->forward(points).argmax(1).eq(clusters).sum().item<double>() / 1000;
}
