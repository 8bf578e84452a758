#include "frontend/layer_options.h"

#include <torch/nn/modules.h>

namespace detddp::detail {
namespace {

using torch::nn::Module;

template <typename Layer>
auto& options_in(Layer& layer) {
  // The recurrent layers compute with the options of their base class.
  if constexpr (requires { layer.options_base; }) {
    return layer.options_base;
  } else {
    return layer.options;
  }
}

template <typename Layer>
std::optional<LayerOptions> options_as(const Module& module) {
  const auto* layer = dynamic_cast<const Layer*>(&module);
  if (layer == nullptr) {
    return std::nullopt;
  }
  return LayerOptions{std::as_bytes(std::span(&options_in(*layer), 1)),
                      std::as_bytes(std::span(layer, 1)), [](const Module& from, Module& to) {
                        options_in(dynamic_cast<Layer&>(to)) =
                            options_in(dynamic_cast<const Layer&>(from));
                      }};
}

template <typename... Holders>
std::optional<LayerOptions> options_as_any(const Module& module) {
  std::optional<LayerOptions> found;
  static_cast<void>(((found = options_as<typename Holders::ContainedType>(module)) || ...));
  return found;
}

}  // namespace

std::optional<LayerOptions> LayerOptions::of(const Module& module) {
  using namespace torch::nn;  // NOLINT(google-build-using-namespace)
  return options_as_any<
      AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d, AdaptiveLogSoftmaxWithLoss,
      AdaptiveMaxPool1d, AdaptiveMaxPool2d, AdaptiveMaxPool3d, AlphaDropout, AvgPool1d, AvgPool2d,
      AvgPool3d, BCELoss, BCEWithLogitsLoss, BatchNorm1d, BatchNorm2d, BatchNorm3d, Bilinear, CELU,
      CTCLoss, ConstantPad1d, ConstantPad2d, ConstantPad3d, Conv1d, Conv2d, Conv3d, ConvTranspose1d,
      ConvTranspose2d, ConvTranspose3d, CosineEmbeddingLoss, CosineSimilarity, CrossEntropyLoss,
      CrossMapLRN2d, Dropout, Dropout2d, Dropout3d, ELU, Embedding, EmbeddingBag,
      FeatureAlphaDropout, Flatten, Fold, FractionalMaxPool2d, FractionalMaxPool3d, GELU, GLU, GRU,
      GRUCell, GroupNorm, Hardshrink, Hardtanh, HingeEmbeddingLoss, HuberLoss, InstanceNorm1d,
      InstanceNorm2d, InstanceNorm3d, KLDivLoss, L1Loss, LPPool1d, LPPool2d, LSTM, LSTMCell,
      LayerNorm, LeakyReLU, Linear, LocalResponseNorm, LogSoftmax, MSELoss, MarginRankingLoss,
      MaxPool1d, MaxPool2d, MaxPool3d, MaxUnpool1d, MaxUnpool2d, MaxUnpool3d, MultiLabelMarginLoss,
      MultiLabelSoftMarginLoss, MultiMarginLoss, MultiheadAttention, NLLLoss, PReLU,
      PairwiseDistance, PixelShuffle, PixelUnshuffle, PoissonNLLLoss, RNN, RNNCell, RReLU, ReLU,
      ReLU6, ReflectionPad1d, ReflectionPad2d, ReflectionPad3d, ReplicationPad1d, ReplicationPad2d,
      ReplicationPad3d, SELU, SmoothL1Loss, SoftMarginLoss, Softmax, Softmin, Softplus, Softshrink,
      Threshold, TripletMarginLoss, Unflatten, Unfold, Upsample, ZeroPad1d, ZeroPad2d, ZeroPad3d>(
      module);
}

}  // namespace detddp::detail
