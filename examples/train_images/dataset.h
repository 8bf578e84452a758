#pragma once

// Ordinary LibTorch data code, which knows nothing of detddp.

#include <torch/data.h>

#include <utility>

#include "train_images/image_data.h"

namespace examples {

class ImageDataset : public torch::data::Dataset<ImageDataset> {
 public:
  explicit ImageDataset(LabelledImages data) : data_(std::move(data)) {}

  torch::data::Example<> get(std::size_t index) override {
    const auto row = static_cast<std::int64_t>(index);
    return {data_.images.narrow(0, row, 1).to(torch::kFloat).mul_(1.0 / 255), data_.labels[row]};
  }

  std::optional<std::size_t> size() const override { return data_.labels.size(0); }

 private:
  LabelledImages data_;
};

/// Moves the image by up to one pixel along each axis.
struct RandomShift : torch::data::transforms::TensorTransform<> {
  torch::Tensor operator()(torch::Tensor image) override {
    const torch::Tensor offsets = torch::randint(3, {2}, torch::kLong);
    const auto offset = offsets.accessor<std::int64_t, 1>();
    return torch::constant_pad_nd(image, {1, 1, 1, 1})
        .narrow(1, offset[0], image.size(1))
        .narrow(2, offset[1], image.size(2));
  }
};

}  // namespace examples
