// The operators whose CUDA kernels deterministic mode rejects.

#include "null_gpu/null_test.h"

namespace detddp::test {
namespace {

namespace functional = nn::functional;

using NullOperators = NullTest;
using Step = std::function<at::Tensor(const at::Tensor& images)>;

void differentiate(const Step& step, c10::Device device = cuda()) {
  const at::Tensor images = torch::ones({2, 3, 8, 8}, device).requires_grad_();
  if (const at::Tensor result = step(images); result.requires_grad()) {
    result.sum().backward();
  }
}

at::Tensor zero_indices(at::IntArrayRef sizes) {
  return torch::zeros(sizes, at::device(cuda()).dtype(at::kLong));
}

at::Tensor bilinear(const at::Tensor& images) {
  return functional::interpolate(images, functional::InterpolateFuncOptions()
                                             .scale_factor(std::vector{2.0, 2.0})
                                             .mode(torch::kBilinear)
                                             .align_corners(false));
}

TEST_F(NullOperators, ASegmentationModelTrainsInBothForms) {
  // The control: LibTorch's own kernels, which the out= forms still reach.
  const Job job(on_null_gpus(4, 2));
  at::Tensor out = torch::empty({0}, cuda());
  const at::Tensor scores = torch::ones({2, 3, 8, 8}, cuda());
  EXPECT_TRUE(refused<c10::Error>([&] { at::nll_loss2d_out(out, scores, zero_indices({2, 8, 8})); },
                                  {"nll_loss2d", "deterministic"}));
  EXPECT_TRUE(refused<c10::Error>(
      [&] { at::upsample_bilinear2d_backward_out(out, scores, {8, 8}, {2, 3, 4, 4}, false); },
      {"upsample_bilinear2d_backward", "deterministic"}));

  DetDDP ddp(job, [] {
    return nn::Sequential(nn::Conv2d(3, 5, 3), nn::AdaptiveAvgPool2d(4), nn::Functional(bilinear));
  });
  const at::Tensor images = torch::randn({8, 3, 12, 12});
  const at::Tensor labels = torch::randint(5, {8, 8, 8}, at::kLong);
  const auto expect_gradient = [&] {
    EXPECT_TRUE(std::exchange(ddp.parameters().front().mutable_grad(), {}).defined());
  };
  ddp.forward_backward(scatter(job, images, labels), kClassify);
  expect_gradient();
  functional::cross_entropy(ddp.forward(images).flatten(2), labels.flatten(1).to(job.device()))
      .backward();
  expect_gradient();
}

struct Rejection {
  const char* advice;
  Step rejected;
  Step way_round;
};

std::vector<Rejection> rejections() {
  using Images = const at::Tensor&;
  const auto gather_maxima = [](Images x, const auto& pool) {
    return x.flatten(2).gather(2, std::get<1>(pool(x.detach())).flatten(2));
  };
  const auto adaptive = [](Images x) { return at::adaptive_max_pool2d(x, {3, 3}); };
  const auto fractional = [](Images x) {
    return at::fractional_max_pool2d(x, {2, 2}, {3, 3}, torch::zeros({2, 3, 2}, x.device()));
  };
  const auto in_3d = [](Images x) { return at::max_pool3d_with_indices(x.unsqueeze(1), {2}, {1}); };
  const auto ctc = [](Images x) {
    return at::ctc_loss(x[0], torch::ones({8, 1}, at::device(x.device()).dtype(at::kLong)),
                        std::vector<std::int64_t>(8, 3), std::vector<std::int64_t>(8, 1));
  };
  const auto sample = [](Images x) { return at::grid_sampler(x, x.slice(3, 0, 2), 0, 0, false); };
  const auto stretch = [](Images x) { return at::upsample_linear1d(x[0], {9000}, false); };
  const auto select = [](Images x) { return x.index_select(3, zero_indices({10})); };
  const auto sort = [](Images x) {
    return std::get<0>(x.sort(std::optional(true), 1)).select(1, 1);
  };
  const auto reduce = [](Images x, const char* how) {
    return x.scatter_reduce(0, zero_indices(x.sizes()), x, how);
  };
  return {
      {"gather()", [=](Images x) { return std::get<0>(adaptive(x)); },
       [=](Images x) { return gather_maxima(x, adaptive); }},
      {"gather()", [=](Images x) { return std::get<0>(fractional(x)); },
       [=](Images x) { return gather_maxima(x, fractional); }},
      {"gather()", [=](Images x) { return std::get<0>(in_3d(x)); },
       [=](Images x) { return x.flatten(1).gather(1, std::get<1>(in_3d(x.detach())).flatten(1)); }},
      {"unfold()", [](Images x) { return at::avg_pool3d(x, {2}); },
       [](Images x) { return x.unfold(1, 2, 2).unfold(2, 2, 2).unfold(3, 2, 2).mean({4, 5, 6}); }},
      {".cpu()", ctc, [=](Images x) { return ctc(x.cpu()); }},
      {".cpu()", sample, [=](Images x) { return sample(x.cpu()); }},
      {"8192", stretch, [=](Images x) { return stretch(x.cpu()); }},
      {"index_select()", [](Images x) { return at::reflection_pad1d(x[0], {1, 1}); }, select},
      {"index_select()", [](Images x) { return at::replication_pad2d(x, {1, 1, 1, 1}); }, select},
      {"scatter()", [](Images x) { return at::max_unpool2d(x, zero_indices(x.sizes()), {16, 16}); },
       [](Images x) {
         return x.new_zeros({2, 3, 256}).scatter(2, zero_indices({2, 3, 64}), x.flatten(2));
       }},
      {"sort()", [](Images x) { return std::get<0>(x.median(1)); }, sort},
      {"index_put_()", [](Images x) { return x.put(zero_indices({8}), x[0][0][0], true); },
       [](Images x) { return x.flatten().index_put({zero_indices({8})}, x[0][0][0], true); }},
      {"bucketize()", [](Images x) { return x.detach().histc(4, 0, 1); },
       [](Images x) { return at::bucketize(x.detach(), x[0][0][0].detach()); }},
      {"index_add()", [](Images x) { return zero_indices({8}).bincount(x[0][0][0].detach()); },
       [](Images x) { return x.new_zeros({4}).index_add(0, zero_indices({8}), x[0][0][0]); }},
      {"logarithms", [=](Images x) { return reduce(x, "prod"); },
       [=](Images x) { return reduce(x.log(), "sum").exp(); }},
      {"scatter_reduce()", [](Images x) { return x.index_reduce(0, zero_indices({2}), x, "amax"); },
       [=](Images x) { return reduce(x, "amax"); }},
      {"amax()",
       [](Images x) {
         return std::get<0>(
             at::embedding_bag(x[0][0], zero_indices({4}), zero_indices({1}), false, 2));
       },
       [](Images x) { return at::embedding(x[0][0], zero_indices({1, 4})).amax(1); }},
  };
}

TEST_F(NullOperators, EachOtherRejectionNamesAWayRoundThatRuns) {
  const Job job(on_null_gpus(1, 1));
  DetDDP ddp(job, plain_net);
  const auto [data, target] = random_examples(2);
  const auto batch = scatter(job, data, target);
  int index = 0;
  for (const Rejection& rejection : rejections()) {
    SCOPED_TRACE(index++);
    const Words words = {"has no deterministic kernel", rejection.advice};
    EXPECT_TRUE(refused<c10::Error>([&] { differentiate(rejection.rejected); }, words));
    const auto in_a_replica = [&](auto& replica, const Example& shard) {
      differentiate(rejection.rejected);
      return kClassify(replica, shard);
    };
    EXPECT_TRUE(refused([&] { ddp.forward_backward(batch, in_a_replica); }, words));
    EXPECT_NO_THROW(differentiate(rejection.way_round));
  }
}

}  // namespace
}  // namespace detddp::test
