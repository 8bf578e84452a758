#pragma once

// ResNet-18 (He et al., 2015), with the names of torchvision's and timm's weights.

#include <torch/nn.h>

#include <cstdint>
#include <string>

namespace examples {

class ResNet18 : public torch::nn::Module {
 public:
  explicit ResNet18(std::int64_t classes) {
    std::int64_t in = 64;
    for (const std::int64_t out : {64, 128, 256, 512}) {
      torch::nn::Sequential stage(std::make_shared<Block>(in, out),
                                  std::make_shared<Block>(out, out));
      stages_.push_back(register_module("layer" + std::to_string(stages_.size() + 1), stage));
      in = out;
    }
    head_ = register_module("fc", torch::nn::Linear(in, classes));
  }

  torch::Tensor forward(const torch::Tensor& images) {
    torch::Tensor maps =
        torch::max_pool2d(norm_(stem_(images)).relu(), 3, /*stride=*/2, /*padding=*/1);
    for (torch::nn::Sequential& stage : stages_) {
      maps = stage->forward(maps);
    }
    return head_(maps.mean({2, 3}));
  }

 private:
  static torch::nn::Conv2d convolution(std::int64_t in, std::int64_t out, std::int64_t size,
                                       std::int64_t stride) {
    return torch::nn::Conv2d(
        torch::nn::Conv2dOptions(in, out, size).stride(stride).padding(size / 2).bias(false));
  }

  /// It halves the maps' sides where it doubles their number.
  class Block : public torch::nn::Module {
   public:
    Block(std::int64_t in, std::int64_t out)
        : conv1_(register_module("conv1", convolution(in, out, 3, out / in))),
          bn1_(register_module("bn1", torch::nn::BatchNorm2d(out))),
          conv2_(register_module("conv2", convolution(out, out, 3, 1))),
          bn2_(register_module("bn2", torch::nn::BatchNorm2d(out))) {
      if (in != out) {
        downsample_ = register_module(
            "downsample",
            torch::nn::Sequential(convolution(in, out, 1, 2), torch::nn::BatchNorm2d(out)));
      }
    }

    torch::Tensor forward(const torch::Tensor& maps) {
      const torch::Tensor residual = bn2_(conv2_(bn1_(conv1_(maps)).relu()));
      return (residual + (downsample_ ? downsample_->forward(maps) : maps)).relu();
    }

   private:
    torch::nn::Conv2d conv1_;
    torch::nn::BatchNorm2d bn1_;
    torch::nn::Conv2d conv2_;
    torch::nn::BatchNorm2d bn2_;
    torch::nn::Sequential downsample_ = nullptr;
  };

  torch::nn::Conv2d stem_ = register_module("conv1", convolution(3, 64, 7, 2));
  torch::nn::BatchNorm2d norm_ = register_module("bn1", torch::nn::BatchNorm2d(64));
  std::vector<torch::nn::Sequential> stages_;
  torch::nn::Linear head_ = nullptr;
};

}  // namespace examples
