#include "train/workloads.h"

#include "pretrained/resnet.h"
#include "train_text/gpt.h"

namespace bench {
namespace {

namespace nn = torch::nn;

constexpr examples::GptShape kGpt2{
    .vocabulary = 50257, .context = 1024, .width = 768, .heads = 12, .layers = 12};

nn::Sequential make_resnet18() {
  nn::Sequential model(std::make_shared<examples::ResNet18>(1000));
  for (const torch::Tensor& weight : model->parameters()) {
    if (weight.dim() == 4) {
      weight.set_data(weight.to(torch::MemoryFormat::ChannelsLast));
    }
  }
  return model;
}

nn::Sequential make_cnn() {
  nn::Sequential model;
  for (const auto& [in, out] : {std::pair(1, 32), {32, 64}}) {
    nn::Conv2d convolution(nn::Conv2dOptions(in, out, 3).padding(1));
    convolution->weight.set_data(convolution->weight.to(torch::MemoryFormat::ChannelsLast));
    model->extend(*nn::Sequential(convolution, nn::BatchNorm2d(out), nn::ReLU(), nn::MaxPool2d(2)));
  }
  model->extend(*nn::Sequential(nn::Flatten(), nn::Dropout(0.25), nn::Linear(64 * 7 * 7, 128),
                                nn::ReLU(), nn::Linear(128, 10)));
  return model;
}

}  // namespace

nn::Sequential Workload::make_model() const {
  if (name == "mlp") {
    return nn::Sequential(nn::Linear(784, 1024), nn::ReLU(), nn::Dropout(0.1),
                          nn::Linear(1024, 1024), nn::ReLU(), nn::Dropout(0.1),
                          nn::Linear(1024, 10));
  }
  if (name == "cnn" || name == "resnet18") {
    return name == "cnn" ? make_cnn() : make_resnet18();
  }
  return nn::Sequential(
      std::make_shared<examples::Gpt>(name == "gpt2" ? kGpt2 : examples::GptShape()));
}

std::unique_ptr<torch::optim::Optimizer> Workload::make_optimizer(
    const std::vector<torch::Tensor>& parameters) const {
  namespace optim = torch::optim;
  if (name == "mlp") {
    return std::make_unique<optim::Adam>(parameters, 1e-4);
  }
  if (name == "cnn" || name == "resnet18") {
    return std::make_unique<optim::SGD>(parameters, optim::SGDOptions(1e-3).momentum(0.9));
  }
  return std::make_unique<optim::AdamW>(parameters, 1e-4);
}

torch::data::Example<> Workload::make_batch() const {
  if (name == "mlp") {
    return {torch::randn({256, 784}), torch::randint(10, {256}, torch::kLong)};
  }
  if (name == "cnn") {
    return {torch::randn({128, 1, 28, 28}).to(torch::MemoryFormat::ChannelsLast),
            torch::randint(10, {128}, torch::kLong)};
  }
  if (name == "resnet18") {
    return {torch::randn({16, 3, 224, 224}).to(torch::MemoryFormat::ChannelsLast),
            torch::randint(1000, {16}, torch::kLong)};
  }
  const auto tokens = [&] {
    return name == "gpt2" ? torch::randint(kGpt2.vocabulary, {8, 64}, torch::kLong)
                          : torch::randint(256, {16, 64}, torch::kLong);
  };
  return {tokens(), tokens()};
}

}  // namespace bench
