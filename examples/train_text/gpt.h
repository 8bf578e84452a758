#pragma once

#include <torch/nn.h>

#include <cstdint>

namespace examples {

struct GptShape {
  std::int64_t vocabulary = 256;
  std::int64_t context = 64;
  std::int64_t width = 128;
  std::int64_t heads = 4;
  std::int64_t layers = 4;
  double dropout = 0.1;
};

/// A pre-norm transformer whose output layer is tied to its embedding.
class Gpt : public torch::nn::Module {
 public:
  explicit Gpt(const GptShape& shape = {});

  /// From tokens [samples, length] to the next tokens' logits [samples, length, vocabulary].
  torch::Tensor forward(const torch::Tensor& tokens);

 private:
  torch::nn::Embedding embedding_;
  torch::Tensor positions_;
  torch::nn::Sequential body_;
};

}  // namespace examples
