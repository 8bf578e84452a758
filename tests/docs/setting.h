#pragma once

// What the manual's listings take for granted. They are compiled and not run.

#include <detddp/detddp.h>
#include <torch/script.h>
#include <torch/torch.h>

namespace F = torch::nn::functional;
using torch::data::transforms::Stack;

struct Images : torch::data::Dataset<Images> {
  torch::data::Example<> get(std::size_t index) override;
  std::optional<std::size_t> size() const override;
};

struct RandomFlip : torch::data::transforms::TensorTransform<> {
  torch::Tensor operator()(torch::Tensor image) override;
};

using Net = torch::nn::Linear;

struct Tempered : torch::nn::Module {
  double temperature = 1;
};

struct Setting {
  detddp::Job& job;
  detddp::DetDDP<Net>& ddp;
  detddp::DetDDP<Net>& critic;
  detddp::DetDDP<Net>& generator;
  detddp::DetDDP<Tempered>& tempered;
  torch::optim::Optimizer& optimizer;
  detddp::DataLoader<torch::data::Example<>>& loader;
  detddp::DataLoader<torch::data::Example<>>& test_loader;
  detddp::Batch<torch::data::Example<>>& batch;
  detddp::Checkpoint& checkpoint;
  Images dataset;
  std::size_t size;
  std::int64_t epoch;
  torch::Tensor labels;
  torch::Tensor lengths;
  std::function<double()> validation_loss;
  std::function<Net()> make_net;
};
