#include "portable/portable_job.h"
#include "support/vector_targets.h"

namespace detddp::test {
namespace {

using Convolution = PortableJob;
using Sizes = std::vector<std::int64_t>;

struct RandomConvolution {
  explicit RandomConvolution(int trial) : transposed(trial % 4 == 3) {
    Generator& random = current_generator();
    const int axes = 1 + (trial % 3);
    groups = random.integer(1, 4);
    const std::int64_t in = random.integer(1, 7);
    const std::int64_t out = random.integer(1, 20);
    Sizes input{random.integer(1, 4), groups * in};
    Sizes weight = transposed ? Sizes{groups * in, out} : Sizes{groups * out, in};
    for (int axis = 0; axis < axes; ++axis) {
      weight.push_back(random.integer(1, 4));
      stride.push_back(random.integer(1, 4));
      padding.push_back(random.integer(0, 3));
      dilation.push_back(random.integer(1, 3));
      output_padding.push_back(transposed ? random.integer(0, stride.back()) : 0);
      // Some need several pieces of scratch.
      input.push_back(random.integer(5, trial % 10 == 0 ? 60 / axes * 2 : 10));
    }
    tensors = {torch::randn(input), torch::randn(weight), torch::randn({groups * out})};
    if (axes > 1 && random.integer(0, 2) == 0) {
      at::Tensor& moved = tensors[random.integer(0, 2)];
      moved =
          moved.to(axes == 2 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d);
    }
  }

  // The output, and the gradients of input, weight and bias.
  std::vector<at::Tensor> results(at::ScalarType type) const {
    std::vector<at::Tensor> leaves;
    leaves.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) {
      leaves.push_back(tensor.detach().to(type).requires_grad_());
    }
    const at::Tensor output = torch::convolution(leaves[0], leaves[1], leaves[2], stride, padding,
                                                 dilation, transposed, output_padding, groups);
    const RandomScope scope(StreamKey{});
    output.backward(torch::rand(output.sizes()).to(type));
    return {output.detach(), leaves[0].grad(), leaves[1].grad(), leaves[2].grad()};
  }

  bool transposed;
  std::int64_t groups;
  Sizes stride, padding, dilation, output_padding;
  std::vector<at::Tensor> tensors;
};

// Float64 runs on LibTorch's own kernels.
TEST_F(Convolution, AndItsGradientsMatchFloat64AndHaveOneResultOnEveryVectorTarget) {
  for (int trial = 0; trial < 150; ++trial) {
    const RandomConvolution convolution(trial);
    const std::vector<at::Tensor> exact = convolution.results(at::kDouble);
    const std::vector<at::Tensor> ours = convolution.results(at::kFloat);
    const std::vector<at::Tensor> half = convolution.results(at::kBFloat16);
    for (std::size_t index = 0; index < exact.size(); ++index) {
      EXPECT_TRUE(close_to(ours[index], exact[index], 2e-5)) << trial << " " << index;
      EXPECT_TRUE(close_to(half[index], exact[index], 5e-2)) << trial << " " << index;
    }
    on_every_vector_target(
        [&] { EXPECT_EQ(digest(convolution.results(at::kFloat)), digest(ours)) << trial; });
  }
}

// Each number of `values`, in order, is added to the element whose number from 1 is in `places`.
at::Tensor add_in_order(const at::Tensor& values, const at::Tensor& places, std::int64_t elements) {
  const at::Tensor sums = torch::zeros({1 + elements});
  auto* sum = sums.data_ptr<float>();
  const auto* place = places.const_data_ptr<float>();
  for (const float value : std::span(values.const_data_ptr<float>(), values.numel())) {
    sum[static_cast<std::int64_t>(*place++)] += value;
  }
  return sums.slice(0, 1);
}

TEST_F(Convolution, ItsGradientsHaveTheStatedOrderAcrossPiecesOfABatch) {
  for (const auto& [channels, filters] : {std::pair(1, 32), {3, 1}, {12, 5}, {32, 70}}) {
    for (const std::int64_t stride : {1, 2}) {
      const at::Tensor image = torch::randn({19, channels, 23, 21}).requires_grad_();
      const at::Tensor weight = torch::randn({filters, channels, 3, 3}).requires_grad_();
      const at::Tensor output = torch::conv2d(image, weight, {}, stride, 1);
      const at::Tensor gradient = torch::randn_like(output);
      output.backward(gradient);

      const at::NoGradGuard no_grad;
      const auto patches_of = [&](const at::Tensor& images) {
        const at::Tensor all = torch::im2col(images, {3, 3}, {1, 1}, {1, 1}, {stride, stride});
        return all.unflatten(1, {-1, 9})
            .permute({0, 3, 2, 1})
            .flatten(0, 1)
            .flatten(1)
            .contiguous();
      };
      const auto rows_of = [](const at::Tensor& maps) { return maps.movedim(1, -1).flatten(0, 2); };
      const at::Tensor kernels = weight.movedim(1, -1).flatten(1);
      EXPECT_TRUE(same_bits(rows_of(output), patches_of(image).mm(kernels.t())));
      EXPECT_TRUE(same_bits(weight.grad().movedim(1, -1).flatten(1),
                            rows_of(gradient).t().mm(patches_of(image))));
      const at::Tensor places = torch::arange(1.0, image.numel() + 1).view_as(image);
      EXPECT_TRUE(same_bits(
          image.grad().flatten(),
          add_in_order(rows_of(gradient).mm(kernels), patches_of(places), image.numel())));
    }
  }
}

TEST_F(Convolution, IsTheProductOfPatchesOrderedByKernelPositionAndThenChannel) {
  const at::Tensor image = torch::randn({1, 5, 6, 7}).to(at::MemoryFormat::ChannelsLast);
  const at::Tensor weight = torch::randn({4, 5, 3, 3});
  const at::Tensor patches =
      torch::im2col(image, {3, 3}, {1, 1}, {1, 1}, {1, 1}).view({5, 9, 42}).permute({2, 1, 0});
  const at::Tensor output = torch::conv2d(image, weight, {}, 1, 1);
  EXPECT_TRUE(output.is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(same_bits(output[0].flatten(1).t(),
                        patches.flatten(1).mm(weight.permute({2, 3, 1, 0}).flatten(0, 2))));
}

TEST_F(Convolution, HasASecondDerivativeAndRefusesBadShapes) {
  const at::Tensor image = torch::randn({2, 3, 8, 8});
  const at::Tensor weight = torch::randn({4, 3, 3, 3});
  const auto penalty_gradient = [&](at::ScalarType type) {
    const at::Tensor x = image.detach().to(type).requires_grad_();
    const at::Tensor w = weight.detach().to(type).requires_grad_();
    const at::Tensor slope =
        torch::autograd::grad({torch::conv2d(x, w, {}, 2).sin().sum()}, {x}, {}, true, true)[0];
    return torch::autograd::grad({slope.square().sum()}, {w})[0];
  };
  EXPECT_TRUE(close_to(penalty_gradient(at::kFloat), penalty_gradient(at::kDouble), 1e-5));
  EXPECT_EQ(torch::conv2d(image.narrow(0, 0, 0), weight).sizes(), (at::IntArrayRef{0, 4, 6, 6}));
  EXPECT_TRUE(refused<c10::Error>([&] { torch::conv2d(image.narrow(1, 0, 2), weight); },
                                  {"3 input channels"}));
  EXPECT_TRUE(
      refused<c10::Error>([&] { torch::conv2d(image.narrow(2, 0, 2), weight); }, {"too small"}));
  EXPECT_TRUE(refused<c10::Error>([&] { torch::conv2d(image, weight, {}, 0); }, {"stride"}));
  EXPECT_TRUE(
      refused<c10::Error>([&] { torch::conv2d(image, weight, torch::ones({3})); }, {"bias of 4"}));
}

}  // namespace
}  // namespace detddp::test
