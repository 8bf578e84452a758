#include "kernels/cpu/product.h"
#include "portable/portable_job.h"
#include "support/vector_targets.h"

namespace detddp::test {
namespace {

using Product = PortableJob;

// Row-major, column-major, strided in both directions or broadcast, and at any alignment.
at::Tensor random_matrix(std::int64_t rows, std::int64_t columns) {
  Generator& random = current_generator();
  const std::int64_t gap = random.integer(0, 2) * random.integer(0, 70);
  const std::array<std::array<std::int64_t, 2>, 5> strides = {
      {{columns + gap, 1}, {1, rows + gap}, {(2 * columns) + gap, 2}, {0, 1}, {1, 0}}};
  const auto [down, across] = strides.at(random.integer(0, 7) % 5);
  const std::int64_t offset = random.integer(0, 16);
  const at::Tensor memory = torch::randn({offset + (rows * down) + (columns * across)});
  return memory.as_strided({rows, columns}, {down, across}, offset);
}

at::Tensor scalar_chains(const at::Tensor& left, const at::Tensor& right) {
  const at::Tensor a = left.contiguous();
  const at::Tensor b = right.t().contiguous();
  const at::Tensor out = torch::empty({a.size(0), b.size(0)});
  const std::int64_t depth = a.size(1);
  for (std::int64_t index = 0, count = out.numel(); index < count; ++index) {
    const float* row = a.const_data_ptr<float>() + (index / b.size(0) * depth);
    const float* column = b.const_data_ptr<float>() + (index % b.size(0) * depth);
    float sum = 0;
    for (std::int64_t k = 0; k < depth; ++k) {
      sum = std::fma(row[k], column[k], sum);
    }
    out.data_ptr<float>()[index] = sum;
  }
  return out;
}

TEST_F(Product, EqualsAScalarChainOnEveryVectorTargetForRandomShapesAndStrides) {
  Generator& random = current_generator();
  for (int trial = 0; trial < 350; ++trial) {
    std::array<std::int64_t, 3> sizes{};
    for (std::int64_t& size : sizes) {
      size = random.integer(1, random.integer(0, 3) == 0 ? 8 : 90);
    }
    // Past every block size, one or two dimensions at a time.
    sizes.at(trial % 3) = trial % 4 == 0 ? random.integer(250, 1200) : sizes.at(trial % 3);
    sizes.at((trial + 1) % 3) =
        trial % 20 == 0 ? random.integer(250, 600) : sizes.at((trial + 1) % 3);
    // A vector on either side has kernels of its own.
    sizes.at(2 * (trial % 2)) = trial % 7 == 0 ? 1 : sizes.at(2 * (trial % 2));
    const at::Tensor left = random_matrix(sizes[0], sizes[1]);
    const at::Tensor right = random_matrix(sizes[1], sizes[2]);
    const at::Tensor expected = scalar_chains(left, right);
    on_every_vector_target([&] {
      EXPECT_TRUE(same_bits(left.mm(right), expected))
          << left.sizes() << left.strides() << right.sizes() << right.strides();
    });
  }
}

TEST_F(Product, TheOrderMattersAndAProductInPiecesKeepsIt) {
  for (const auto& [rows, columns] : {std::pair(37, 70), {300, 2}, {1, 45}, {45, 1}}) {
    const at::Tensor left = torch::randn({rows, 200});
    const at::Tensor right = torch::randn({200, columns});
    EXPECT_FALSE(same_bits(left.flip(1).mm(right.flip(0)), left.mm(right)));

    const at::Tensor out = torch::empty({rows, columns});
    for (const int start : {0, 100}) {
      detail::multiply({left.data_ptr<float>() + start, rows, 100, 200, 1},
                       {right[start].data_ptr<float>(), 100, columns, columns, 1},
                       {out.data_ptr<float>(), rows, columns, columns, 1},
                       start == 0 ? detail::ChainStart::Zero : detail::ChainStart::Output);
    }
    EXPECT_TRUE(same_bits(out, left.mm(right)));
  }
}

TEST_F(Product, ServesEveryFormOfTheOperators) {
  const at::Tensor left = torch::randn({3, 9, 40});
  const at::Tensor right = torch::randn({3, 21, 40}).transpose(1, 2);
  const at::Tensor bias = torch::randn({21});
  const at::Tensor all =
      torch::stack({scalar_chains(left[0], right[0]), scalar_chains(left[1], right[1]),
                    scalar_chains(left[2], right[2])});
  const at::Tensor scaled = (all * 0.3) + (bias * 1.7);
  at::Tensor out = torch::empty({0});
  EXPECT_TRUE(same_bits(left.matmul(right), all));
  EXPECT_TRUE(same_bits(torch::bmm_out(out, left, right), all));
  EXPECT_TRUE(same_bits(torch::baddbmm(bias, left, right, 1.7, 0.3), scaled));
  EXPECT_TRUE(same_bits(bias.repeat({3, 9, 1}).baddbmm_(left, right, 1.7, 0.3), scaled));
  EXPECT_TRUE(same_bits(
      torch::addmm_out(out = torch::empty({0}), bias, left[0], right[0], 1.7, 0.3), scaled[0]));
  EXPECT_TRUE(same_bits(torch::addmm(bias * NAN, left[0], right[0], 0), all[0]));
  EXPECT_TRUE(same_bits(torch::linear(left, right[0].t(), bias)[0], all[0] + bias));
  EXPECT_TRUE(
      same_bits(left[0].narrow(1, 0, 0).mm(right[0].narrow(0, 0, 0)), torch::zeros({9, 21})));
  EXPECT_EQ(left.narrow(1, 0, 0).bmm(right).sizes(), (at::IntArrayRef{3, 0, 21}));

  const at::Tensor half = left[0].to(at::kBFloat16);
  EXPECT_TRUE(
      same_bits(half.mm(half.t()),
                scalar_chains(half.to(at::kFloat), half.t().to(at::kFloat)).to(at::kBFloat16)));
  EXPECT_TRUE(close_to(all, left.to(at::kDouble).bmm(right.to(at::kDouble)), 1e-6));
  EXPECT_TRUE(refused<c10::Error>([&] { left[0].mm(left[0]); }, {"shapes cannot be multiplied"}));
}

}  // namespace
}  // namespace detddp::test
