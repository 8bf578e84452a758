#include "ops/random/tensor_fill.h"

#include <ATen/Dispatch_v2.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/BFloat16-math.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "device/accelerator.h"
#include "kernels/cpu/random.h"
#include "kernels/distributions.h"
#include "support/dense.h"

#define DETDDP_FOR_REALS(tensor, name, ...)                                               \
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, (tensor).scalar_type(), name, \
                                  __VA_ARGS__)

#define DETDDP_FOR_NUMBERS(tensor, name, ...)                                                 \
  AT_DISPATCH_V2((tensor).scalar_type(), name, AT_WRAP(__VA_ARGS__), AT_EXPAND(AT_ALL_TYPES), \
                 AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES), at::kBool, at::kHalf, at::kBFloat16)

namespace detddp::detail {
namespace {

// Calls `use(first, count)` for consecutive chunks of [0, size).
template <typename Use>
void for_chunks(std::size_t size, const Use& use) {
  for (std::size_t first = 0; first < size; first += kFillChunk) {
    use(first, std::min(kFillChunk, size - first));
  }
}

template <typename From, typename To>
void convert(const From* from, std::size_t count, To* to) {
  std::transform(from, from + count, to, [](From value) { return c10::convert<To>(value); });
}

// `write` fills a row-major tensor like `self`: `self` itself, if it is one.
template <typename Write>
void write_row_major(const at::Tensor& self, const Write& write) {
  if (self.is_contiguous()) {
    write(self);
    return;
  }
  const at::Tensor scratch = at::empty(self.sizes(), self.options());
  write(scratch);
  self.copy_(scratch);
}

template <typename Distribution>
void fill_on_gpu(const at::Tensor& self, const Draw& draw, const Distribution& distribution) {
  using Value = typename Distribution::Value;
  constexpr at::ScalarType kType = c10::CppTypeToScalarType<Value>::value;
  const bool direct = self.is_contiguous() && self.scalar_type() == kType;
  const at::Tensor values = direct ? self : at::empty(self.sizes(), self.options().dtype(kType));
  const auto out = elements<Value>(values);
  accelerator()->launch(self.device(),
                        FillKernel<Distribution>{draw, distribution, out.data(), out.size()});
  if (!direct) {
    self.copy_(values);
  }
}

// With a `draw` it also writes `keep`.
at::Tensor mask_on_gpu(const at::Tensor& input, const at::Tensor& keep, double scale,
                       const std::optional<Draw>& draw, double p) {
  at::Tensor output = at::empty_like(input);
  DETDDP_FOR_REALS(input, "dropout", [&] {
    const auto out = elements<scalar_t>(output);
    accelerator()->launch(
        input.device(),
        MaskKernel<scalar_t>{draw.has_value(), draw.value_or(Draw{}), Bernoulli(1 - p),
                             static_cast<at::opmath_type<scalar_t>>(scale),
                             input.const_data_ptr<scalar_t>(), elements<std::uint8_t>(keep).data(),
                             out.data(), out.size()});
  });
  return output;
}

template <typename Scalar, typename Distribution>
void fill_as(const at::Tensor& self, const Draw& draw, const Distribution& distribution) {
  using Value = typename Distribution::Value;
  if (!self.is_cpu()) {
    fill_on_gpu(self, draw, distribution);
    return;
  }
  write_row_major(self, [&](const at::Tensor& target) {
    constexpr bool kByteFlags = std::is_same_v<Distribution, Bernoulli> && sizeof(Scalar) == 1;
    if constexpr (std::is_same_v<Scalar, Value> || kByteFlags) {
      fill(draw, distribution, 0, elements<Value>(target));
    } else {
      const auto out = elements<Scalar>(target);
      std::array<Value, kFillChunk> values;
      for_chunks(out.size(), [&](std::size_t first, std::size_t count) {
        fill(draw, distribution, first, std::span(values).first(count));
        convert(values.data(), count, &out[first]);
      });
    }
  });
}

template <typename Scalar>
Scalar largest_below(double bound) {
  const auto rounded = c10::convert<Scalar>(bound);
  return static_cast<double>(rounded) < bound
             ? rounded
             : std::nextafter(rounded, -std::numeric_limits<Scalar>::infinity());
}

template <typename Scalar>
void mask_chunk(const Scalar* in, const std::uint8_t* keep, double scale, std::span<Scalar> out) {
  if constexpr (std::is_floating_point_v<Scalar>) {
    apply_mask(in, keep, static_cast<Scalar>(scale), out);
  } else {
    std::array<float, kFillChunk> wide;
    convert(in, out.size(), wide.data());
    apply_mask(wide.data(), keep, static_cast<float>(scale), std::span(wide).first(out.size()));
    convert(wide.data(), out.size(), out.data());
  }
}

// `prepare(first, mask)` runs on each chunk of the mask just before its use, while it is in cache.
template <typename Prepare>
at::Tensor mask_dense(const at::Tensor& input, const at::Tensor& keep, double scale,
                      const Prepare& prepare) {
  at::Tensor output = at::empty_like(input);
  const auto mask = elements<std::uint8_t>(keep);
  DETDDP_FOR_REALS(input, "dropout", [&] {
    const auto* in = input.const_data_ptr<scalar_t>();
    const auto out = elements<scalar_t>(output);
    for_chunks(out.size(), [&](std::size_t first, std::size_t count) {
      prepare(first, mask.subspan(first, count));
      mask_chunk(in + first, &mask[first], scale, out.subspan(first, count));
    });
  });
  return output;
}

}  // namespace

void fill_uniform(const at::Tensor& self, const Draw& draw, double low, double high) {
  DETDDP_FOR_REALS(self, "uniform_", [&] {
    using Real = at::opmath_type<scalar_t>;
    const auto from = static_cast<Real>(low);
    const Real top = std::max<Real>(largest_below<scalar_t>(high), c10::convert<scalar_t>(low));
    fill_as<scalar_t>(self, draw, Uniform<Real>{from, static_cast<Real>(high - low), top});
  });
}

void fill_normal(const at::Tensor& self, const Draw& draw, double mean, double deviation) {
  DETDDP_FOR_REALS(self, "normal_", [&] {
    using Real = at::opmath_type<scalar_t>;
    fill_as<scalar_t>(self, draw,
                      Normal<Real>{static_cast<Real>(mean), static_cast<Real>(deviation)});
  });
}

void fill_exponential(const at::Tensor& self, const Draw& draw, double rate) {
  DETDDP_FOR_REALS(self, "exponential_", [&] {
    using Real = at::opmath_type<scalar_t>;
    fill_as<scalar_t>(self, draw, Exponential<Real>{static_cast<Real>(1 / rate)});
  });
}

void fill_bernoulli(const at::Tensor& self, const Draw& draw, double p) {
  DETDDP_FOR_NUMBERS(self, "bernoulli_", [&] { fill_as<scalar_t>(self, draw, Bernoulli(p)); });
}

void fill_bernoulli(const at::Tensor& self, const Draw& draw, const at::Tensor& p) {
  const at::Tensor chances = row_major(p);
  const at::Tensor flags = at::empty(self.sizes(), at::kBool);
  const auto* chance = chances.const_data_ptr<double>();
  const auto out = elements<std::uint8_t>(flags);
  PhiloxBlock words{};
  for (std::size_t i = 0; i < out.size(); ++i) {
    if (i % 4 == 0) {
      words = draw.block(i / 4);
    }
    Bernoulli{chance[i]}(&words[i % 4], &out[i]);
  }
  self.copy_(flags);
}

void fill_integers(const at::Tensor& self, const Draw& draw, std::int64_t low,
                   std::uint64_t count) {
  with_integers(low, count, [&](const auto& integers) {
    DETDDP_FOR_NUMBERS(self, "random_", [&] { fill_as<scalar_t>(self, draw, integers); });
  });
}

void fill_permutation(const at::Tensor& self, const Draw& draw) {
  const bool direct = self.is_cpu() && self.scalar_type() == at::kLong && self.is_contiguous();
  const at::Tensor order = direct ? self : at::empty(self.sizes(), at::kLong);
  fill_permutation(draw, elements<std::int64_t>(order));
  if (!direct) {
    self.copy_(order);
  }
}

std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, const Draw& draw, double p) {
  const double scale = p == 1 ? 0 : 1 / (1 - p);
  const at::Tensor keep = at::empty_like(input, at::kBool);
  if (!input.is_contiguous()) {
    fill_bernoulli(keep, draw, 1 - p);
    return {apply_mask(input, keep, scale), keep};
  }
  if (!input.is_cpu()) {
    return {mask_on_gpu(input, keep, scale, draw, p), keep};
  }
  const Bernoulli kept(1 - p);
  return {mask_dense(input, keep, scale,
                     [&](std::size_t first, auto mask) { fill(draw, kept, first, mask); }),
          keep};
}

at::Tensor apply_mask(const at::Tensor& input, const at::Tensor& keep, double scale) {
  const at::Tensor dense = input.is_non_overlapping_and_dense() ? input : input.clone();
  const at::Tensor mask =
      same_strides(dense, keep) ? keep : at::empty_like(dense, at::kBool).copy_(keep);
  if (!dense.is_cpu()) {
    return mask_on_gpu(dense, mask, scale, std::nullopt, 0);
  }
  return mask_dense(dense, mask, scale, [](std::size_t /*first*/, auto /*mask*/) {});
}

}  // namespace detddp::detail
