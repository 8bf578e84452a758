#include "train_images/models.h"

#include <torch/nn.h>

namespace examples {
namespace {

namespace nn = torch::nn;

void add_block(nn::Sequential& model, std::int64_t in, std::int64_t out) {
  nn::Conv2d convolution(nn::Conv2dOptions(in, out, 3).padding(1).bias(false));
  // Channels-last weights make the activations so too, which the CPU's kernels prefer.
  convolution->weight.set_data(convolution->weight.to(torch::MemoryFormat::ChannelsLast));
  model->push_back(convolution);
  model->push_back(nn::BatchNorm2d(out));
  model->push_back(nn::MaxPool2d(2));
  model->push_back(nn::ReLU());
}

}  // namespace

nn::Sequential make_model(const std::string& name, std::int64_t height, std::int64_t width,
                          std::int64_t classes) {
  nn::Sequential model;
  std::int64_t features = height * width;
  if (name == "cnn") {
    add_block(model, 1, 32);
    add_block(model, 32, 64);
    features = 64 * (height / 4) * (width / 4);
  }
  model->push_back(nn::Flatten());
  model->push_back(nn::Dropout(0.25));
  model->push_back(nn::Linear(features, 128));
  model->push_back(nn::ReLU());
  model->push_back(nn::Linear(128, classes));
  return model;
}

}  // namespace examples
