#include "kernels/tree.h"

#include <random>

#include "engine/tensor_spec.h"
#include "support/checks.h"
#include "support/serial_tree.h"
#include "support/vector_targets.h"

namespace detddp::test {
namespace {

std::string bracket(const std::string& left, const std::string& right) {
  return "(" + left + "+" + right + ")";
}

// The order in which `ranks` are added when threads take runs that start at `cuts`.
std::string expression(const std::vector<std::int64_t>& ranks, std::int64_t replicas,
                       const std::vector<std::int64_t>& cuts = {0}) {
  std::vector<detail::Partial<std::string>> partials;
  for (std::size_t cut = 0; cut < cuts.size(); ++cut) {
    const Range run{cuts[cut], cut + 1 < cuts.size() ? cuts[cut + 1] : replicas};
    detail::PartialSums<std::string> sums(run.begin, replicas);
    for (const std::int64_t rank : ranks) {
      if (run.contains(rank)) {
        sums.push(rank, std::to_string(rank), bracket);
      }
    }
    std::ranges::move(sums.partials(), std::back_inserter(partials));
  }
  return detail::tree_sum(std::span(partials), bracket);
}

TEST(SumTree, HasTheStatedShape) {
  EXPECT_EQ(expression({0, 1, 2}, 3), "((0+1)+2)");
  EXPECT_EQ(expression({0, 1, 2, 3, 4, 5, 6}, 7), "(((0+1)+(2+3))+((4+5)+6))");
  EXPECT_EQ(expression({1, 2, 3, 6}, 7), "((1+(2+3))+6)");
}

TEST(SumTree, IsTheSameForEveryCutAndEverySetOfMissingRanks) {
  constexpr std::int64_t kReplicas = 7;
  const auto members = [](unsigned bits) {
    std::vector<std::int64_t> ranks;
    for (std::int64_t rank = 0; rank < kReplicas; ++rank) {
      if (((bits >> rank) & 1) != 0) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  };
  for (unsigned present = 1; present < 1 << kReplicas; ++present) {
    for (unsigned cuts = 1; cuts < 1 << kReplicas; cuts += 2) {
      ASSERT_EQ(expression(members(present), kReplicas, members(cuts)),
                expression(members(present), kReplicas));
    }
  }
}

TEST(SumTree, AThreadHoldsLogarithmicallyManyPartials) {
  for (const std::int64_t first : {0, 1, 333}) {
    detail::PartialSums<int> sums(first, 1024);
    for (std::int64_t rank = first; rank < 1024; ++rank) {
      sums.push(rank, 1, std::plus<>());
      ASSERT_LE(sums.partials().size(), first == 0 ? 10 : 20);
    }
  }
}

TEST(SumTree, EveryVectorTargetGivesTheSerialBits) {
  const RandomScope scope(StreamKey{1});
  for (const auto type : {torch::kFloat, torch::kDouble}) {
    for (const std::int64_t replicas : {2, 3, 13}) {
      const at::Tensor all =
          torch::randn({replicas, 1237}, type) * torch::randn({replicas, 1237}, type).mul(5).exp();
      const std::vector<at::Tensor> values = all.unbind();
      std::vector<detail::Operand> operands;
      operands.reserve(values.size());
      for (const at::Tensor& value : values) {
        operands.push_back({std::ssize(operands), detail::bytes_of(value)});
      }
      on_every_vector_target([&] {
        const at::Tensor sum = torch::empty({1237}, type);
        sum_in_order(detail::TensorSpec::like(sum).sum_type(), operands, 1237,
                     detail::bytes_of(sum));
        EXPECT_TRUE(same_bits(sum, serial_tree(values)));
        EXPECT_EQ(static_cast<bool>(same_bits(sum, serial_tree(all.flip(0).unbind()))),
                  replicas == 2);
      });
    }
  }
}

}  // namespace
}  // namespace detddp::test
