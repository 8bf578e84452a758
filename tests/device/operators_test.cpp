#include "device/gpu_test.h"

namespace detddp::test {
namespace {

namespace functional = nn::functional;

using DeviceOperators = GpuTest;
using Function = std::function<at::Tensor(const at::Tensor&)>;

std::int64_t between(std::int64_t low, std::int64_t high) {
  return current_generator().integer(low, high + 1);
}

// The value and the gradient are those of the CPU's own kernels in float64, and have the same bits
// each time.
void expect_the_cpus_result(const Function& function, const at::Tensor& input) {
  const at::Tensor seed = torch::randn_like(function(input));
  const auto run = [&](const at::Tensor& values) {
    const at::Tensor leaf = values.detach().requires_grad_();
    const at::Tensor result = function(leaf);
    result.backward(seed.to(result.options()));
    return std::pair(result.detach(), leaf.grad());
  };
  const auto [expected, expected_gradient] = run(input.to(at::kDouble));
  const auto [result, gradient] = run(input.to(gpu()));
  EXPECT_TRUE(close_to(result, expected, 1e-5)) << input.sizes();
  EXPECT_TRUE(close_to(gradient, expected_gradient, 1e-5)) << input.sizes();
  const auto [again, gradient_again] = run(input.to(gpu()));
  EXPECT_TRUE(same_bits(again, result) && same_bits(gradient_again, gradient));
}

TEST_F(DeviceOperators, CrossEntropyOnThreeToFiveDimensionsIsTheCpus) {
  const Job job(on_gpus(1, {0}));
  for (int trial = 0; trial < 24; ++trial) {
    const std::int64_t classes = between(2, 6);
    std::vector<std::int64_t> sizes(2 + (trial % 3));
    std::ranges::generate(sizes, [] { return between(2, 9); });
    const at::Tensor target = torch::randint(classes, sizes, at::kLong);
    target.view({-1})[0].fill_(1);
    const at::Tensor weight = torch::rand({classes}) + 0.1;
    sizes.insert(sizes.begin() + 1, classes);
    auto options = functional::CrossEntropyFuncOptions()
                       .ignore_index(between(-1, 0))
                       .label_smoothing(trial < 12 ? 0 : 0.1);
    if (trial % 2 == 0) {
      options.reduction(torch::kSum);
    }
    const auto loss = [&](const at::Tensor& scores) {
      options.weight(trial % 4 < 2 ? weight.to(scores.options()) : at::Tensor());
      return functional::cross_entropy(scores, target.to(scores.device()), options);
    };
    expect_the_cpus_result(loss, torch::randn(sizes));
  }
}

TEST_F(DeviceOperators, AMeanOverMorePixelsThanFloat16CanCountKeepsItsGradient) {
  const Job job(on_gpus(1, {0}));
  const at::Tensor scores = torch::randn({1, 2, 300, 300}).to(at::kHalf);
  const at::Tensor target = torch::randint(2, {1, 300, 300}, at::kLong);
  const auto gradient_of = [&](const at::Tensor& values) {
    const at::Tensor leaf = values.detach().requires_grad_();
    (at::nll_loss2d(leaf, target.to(leaf.device())) * 1024).backward();
    return leaf.grad();
  };
  EXPECT_TRUE(close_to(gradient_of(scores.to(gpu())), gradient_of(scores.to(at::kDouble)), 1e-3));
}

TEST_F(DeviceOperators, InterpolationAndAdaptivePoolingHaveTheCpusGradients) {
  const Job job(on_gpus(1, {0}));
  const std::array<std::pair<int, functional::InterpolateFuncOptions::mode_t>, 4> modes = {
      {{1, torch::kLinear}, {2, torch::kBilinear}, {2, torch::kBicubic}, {3, torch::kTrilinear}}};
  for (int trial = 0; trial < 48; ++trial) {
    const auto& [axes, mode] = modes.at(trial % 4);
    std::vector<std::int64_t> shape = {between(1, 3), between(1, 3)};
    std::vector<std::int64_t> sizes;
    std::vector<double> scales;
    for (int axis = 0; axis < axes; ++axis) {
      shape.push_back(between(3, 9));
      sizes.push_back(between(1, 14));
      scales.push_back(std::array{0.5, 1.5, 2.0, 2.7}.at(between(0, 3)));
    }
    auto options = functional::InterpolateFuncOptions().mode(mode).align_corners(trial % 3 == 0);
    options.antialias(axes == 2 && trial >= 36);
    if (between(0, 1) == 0) {
      options.size(sizes);
    } else {
      options.scale_factor(scales).recompute_scale_factor(false);
    }
    at::Tensor input = torch::randn(shape);
    if (axes == 2 && trial % 5 == 0) {
      input = input.contiguous(at::MemoryFormat::ChannelsLast);
    }
    expect_the_cpus_result([&](const at::Tensor& x) { return functional::interpolate(x, options); },
                           input);
    const auto pool =
        std::array{at::adaptive_avg_pool1d, at::adaptive_avg_pool2d, at::adaptive_avg_pool3d}.at(
            axes - 1);
    expect_the_cpus_result([&](const at::Tensor& x) { return pool(x, sizes); },
                           trial % 8 < 4 ? input : input[0]);
  }
}

}  // namespace
}  // namespace detddp::test
