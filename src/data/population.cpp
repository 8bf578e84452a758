#include "data/population.h"

#include <detddp/digest.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/distributions.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {

std::vector<std::int64_t> integers_in(const at::Tensor& tensor, const char* what) {
  if (!tensor.defined() || tensor.dim() != 1 ||
      !c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false)) {
    fail("DetSampler: ", what, " must be a vector of integers; convert them with to(torch::kLong)");
  }
  const at::Tensor values = row_major(tensor.to_dense().to(at::kLong));
  const auto all = elements<const std::int64_t>(values);
  return {all.begin(), all.end()};
}

Population::Population(std::int64_t data_size, const SamplerOptions& options) : size_(data_size) {
  if (const auto& subset = options.subset()) {
    take_subset(*subset, data_size);
  }
  if (const auto& weights = options.weights()) {
    take_weights(*weights, data_size, options.replacement());
  }
}

void Population::take_subset(const at::Tensor& subset, std::int64_t data_size) {
  if (!subset.defined() || subset.dim() != 1 || subset.numel() == 0 ||
      subset.scalar_type() == at::kByte ||
      !c10::isIntegralType(subset.scalar_type(), /*includeBool=*/false)) {
    fail("DetSampler: the subset must be a vector of one or more integer indices; turn a mask ",
         "into one with nonzero().flatten()");
  }
  const at::Tensor indices = row_major(subset.to_dense().to(at::kLong));
  for (const std::int64_t index : elements<const std::int64_t>(indices)) {
    check_range("DetSampler: an index in the subset", index, 0, data_size - 1);
    subset_.push_back(index);
  }
  size_ = std::ssize(subset_);
  fields_.push_back({"subset", digest(indices)});
}

void Population::take_weights(const at::Tensor& weights, std::int64_t data_size, bool replacement) {
  if (!weights.defined() || weights.dim() != 1 || weights.size(0) != data_size ||
      weights.is_complex()) {
    fail("DetSampler: the weights must be a vector of ", data_size, " real numbers, one for each ",
         "sample of the data set; index the classes' weights with the labels");
  }
  const at::Tensor all = row_major(weights.to_dense().to(at::kDouble));
  const auto weight_of = [&, values = elements<const double>(all)](std::int64_t member) {
    return values[index_of(member)];
  };
  double largest = 0;
  for (std::int64_t member = 0; member < size_; ++member) {
    if (!std::isfinite(weight_of(member)) || weight_of(member) < 0) {
      fail("DetSampler: sample ", index_of(member), " has the weight ", weight_of(member),
           "; weights must be finite and not negative");
    }
    largest = std::max(largest, weight_of(member));
  }
  if (largest == 0) {
    fail("DetSampler: every weight is 0, so no sample can be drawn; give one a positive weight");
  }
  fields_.push_back({"weights", digest(all)});

  if (!replacement) {
    fields_.push_back({"replacement", "off"});
    for (std::int64_t member = 0; member < size_; ++member) {
      weights_.push_back(weight_of(member));
    }
    return;
  }
  const int bits = std::countl_zero(static_cast<std::uint64_t>(size_)) - 2;
  std::uint64_t total = 0;
  running_totals_.reserve(size_);
  for (std::int64_t member = 0; member < size_; ++member) {
    total += static_cast<std::uint64_t>(std::ceil(std::ldexp(weight_of(member) / largest, bits)));
    running_totals_.push_back(total);
  }
}

std::int64_t Population::drawable() const { return size_ - std::ranges::count(weights_, 0.0); }

// Efraimidis and Spirakis, "Weighted random sampling with a reservoir", 2006: the order of
// exponential times, each at its member's rate, is that of successive draws. They are compared by
// their logarithms, which no weight makes overflow.
std::vector<std::int64_t> Population::draw_all(const Draw& draw) const {
  std::vector<std::pair<double, std::int64_t>> times;
  for (std::int64_t member = 0; member < size_; ++member) {
    if (const double weight = weights_[member]; weight > 0) {
      const double time = -portable_log(open_unit<double>(draw.block(member).data()));
      times.emplace_back(
          portable_log(time) - portable_log(std::max(weight, std::numeric_limits<double>::min())),
          member);
    }
  }
  std::ranges::sort(times);
  std::vector<std::int64_t> members(times.size());
  std::ranges::transform(times, members.begin(), &std::pair<double, std::int64_t>::second);
  return members;
}

std::int64_t Population::pick(std::uint64_t bits) const {
  const auto place =
      static_cast<std::uint64_t>((static_cast<__uint128_t>(bits) * running_totals_.back()) >> 64);
  return std::ranges::upper_bound(running_totals_, place) - running_totals_.begin();
}

}  // namespace detddp::detail
