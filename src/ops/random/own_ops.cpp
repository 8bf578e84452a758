#include "ops/random/own_ops.h"

#include <ATen/native/DistributionTemplates.h>
#include <ATen/native/TensorFactories.h>
#include <detddp/random_scope.h>

#include <limits>
#include <map>
#include <string>

#include "ops/random/stream.h"
#include "ops/random/tensor_fill.h"

namespace detddp::detail {
namespace {

// LibTorch's own checks, written for custom generators: each calls a kernel class like those below.
namespace checked = at::native::templates;

using Arguments = c10::ArrayRef<c10::IValue>;
using Results = std::vector<c10::IValue>;
using Unused = const std::optional<at::Generator>&;

Draw next_draw() { return take_draw(current_generator()); }

template <typename>
struct UniformKernel {
  void operator()(at::TensorIterator& out, double low, double high, Unused /*stock*/) const {
    fill_uniform(out.tensor(0), next_draw(), low, high);
  }
};

template <typename>
struct NormalKernel {
  void operator()(const at::Tensor& out, double mean, double deviation, Unused /*stock*/) const {
    fill_normal(out, next_draw(), mean, deviation);
  }
};

template <typename>
struct ExponentialKernel {
  void operator()(at::TensorIterator& out, double rate, Unused /*stock*/) const {
    TORCH_CHECK(at::isFloatingType(out.dtype()), "exponential_ expects a floating-point tensor, ",
                "but got ", out.dtype());
    fill_exponential(out.tensor(0), next_draw(), rate);
  }
};

template <typename>
struct BernoulliKernel {
  void operator()(const at::Tensor& out, double p, Unused /*stock*/) const {
    fill_bernoulli(out, next_draw(), p);
  }

  void operator()(const at::Tensor& out, const at::Tensor& p, Unused /*stock*/) const {
    TORCH_CHECK(p.is_floating_point(), "bernoulli_ expects floating-point probabilities, but got ",
                p.scalar_type());
    const at::Tensor chances = p.to(at::kDouble);
    TORCH_CHECK(chances.ge(0).logical_and_(chances.le(1)).all().item<bool>(),
                "bernoulli_ expects every p to be in [0, 1]");
    const at::Tensor expanded = chances.expand(out.sizes());
    fill_bernoulli(out, next_draw(), expanded);
  }
};

template <typename>
struct IntervalKernel {
  void operator()(at::TensorIterator& out, std::uint64_t count, std::int64_t low,
                  Unused /*stock*/) const {
    fill_integers(out.tensor(0), next_draw(), low, count);
  }

  // All of int64.
  void operator()(at::TensorIterator& out, Unused /*stock*/) const {
    const at::ScalarType type = out.dtype();
    TORCH_CHECK(type == at::kLong || type == at::kUInt64 || type == at::kDouble ||
                    type == at::kFloat || type == at::kBFloat16,
                "random_ over all 64 bits handles only int64, double, float and bfloat16");
    fill_integers(out.tensor(0), next_draw(), std::numeric_limits<std::int64_t>::min(), 0);
  }
};

template <typename... Parameters>
Results normal_into(at::Tensor out, const Parameters&... parameters) {
  return {checked::normal_out_impl<NormalKernel, void>(out, parameters..., std::nullopt)};
}

template <typename... Parameters>
Results new_normal(const Parameters&... parameters) {
  return {checked::normal_impl<NormalKernel, void>(parameters..., std::nullopt)};
}

Results integers(at::Tensor self, std::int64_t low, std::optional<std::int64_t> high) {
  return {checked::random_from_to_impl<IntervalKernel, void>(self, low, high, std::nullopt)};
}

template <typename Probability>
Results flags(at::Tensor self, const Probability& p) {
  return {checked::bernoulli_impl_<BernoulliKernel, void>(self, p, std::nullopt)};
}

Results uniform_op(Arguments a) {
  at::Tensor self = a[0].toTensor();
  return {checked::uniform_impl_<UniformKernel, void>(self, a[1].toDouble(), a[2].toDouble(), {})};
}

Results normal_op(Arguments a) {
  at::Tensor self = a[0].toTensor();
  return {checked::normal_impl_<NormalKernel, void>(self, a[1].toDouble(), a[2].toDouble(), {})};
}

Results exponential_op(Arguments a) {
  at::Tensor self = a[0].toTensor();
  return {checked::exponential_impl_<ExponentialKernel, void>(self, a[1].toDouble(), {})};
}

Results bernoulli_out(Arguments a) {
  at::Tensor out = a[2].toTensor();
  return {checked::bernoulli_out_impl<BernoulliKernel, void>(out, a[0].toTensor(), {})};
}

Results randperm_out(Arguments a) {
  const std::int64_t n = a[0].toInt();
  const at::Tensor& out = a[2].toTensor();
  TORCH_CHECK(n >= 0, "randperm expects n to be non-negative, but got ", n);
  TORCH_CHECK(!out.is_complex() && out.scalar_type() != at::kBool, "randperm cannot fill a ",
              out.scalar_type(), " tensor");
  at::native::check_supported_max_int_with_precision(n, out);
  out.resize_({n});
  if (n > 0) {
    fill_permutation(out, next_draw());
  }
  return {out};
}

bool is_real(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16;
}

Results native_dropout(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const double p = a[1].toDouble();
  if (!is_real(input) || input.numel() == 0 || !a[2].toOptional<bool>().value_or(true)) {
    return {};
  }
  TORCH_CHECK(p >= 0 && p <= 1, "dropout expects p to be in [0, 1], but got ", p);
  auto [output, keep] = dropout(input, next_draw(), p);
  return {std::move(output), std::move(keep)};
}

// Draws nothing. It saves the stock kernel's three passes over the gradient.
Results native_dropout_backward(Arguments a) {
  const at::Tensor& gradient = a[0].toTensor();
  const at::Tensor& keep = a[1].toTensor();
  if (!is_real(gradient) || keep.scalar_type() != at::kBool || keep.sizes() != gradient.sizes() ||
      keep.device() != gradient.device()) {
    return {};
  }
  return {apply_mask(gradient, keep, a[2].toDouble())};
}

}  // namespace

OwnKernel own_kernel(const c10::OperatorName& name) {
  static const std::map<std::string, OwnKernel> kernels = {
      {"aten::uniform_", uniform_op},
      {"aten::normal_", normal_op},
      {"aten::normal.Tensor_float",
       [](Arguments a) { return new_normal(a[0].toTensor(), a[1].toDouble()); }},
      {"aten::normal.float_Tensor",
       [](Arguments a) { return new_normal(a[0].toDouble(), a[1].toTensor()); }},
      {"aten::normal.Tensor_Tensor",
       [](Arguments a) { return new_normal(a[0].toTensor(), a[1].toTensor()); }},
      {"aten::normal.Tensor_float_out",
       [](Arguments a) { return normal_into(a[3].toTensor(), a[0].toTensor(), a[1].toDouble()); }},
      {"aten::normal.float_Tensor_out",
       [](Arguments a) { return normal_into(a[3].toTensor(), a[0].toDouble(), a[1].toTensor()); }},
      {"aten::normal.Tensor_Tensor_out",
       [](Arguments a) { return normal_into(a[3].toTensor(), a[0].toTensor(), a[1].toTensor()); }},
      {"aten::exponential_", exponential_op},
      {"aten::bernoulli_.float",
       [](Arguments a) { return flags(a[0].toTensor(), a[1].toDouble()); }},
      {"aten::bernoulli_.Tensor",
       [](Arguments a) { return flags(a[0].toTensor(), a[1].toTensor()); }},
      {"aten::bernoulli.out", bernoulli_out},
      {"aten::random_", [](Arguments a) { return integers(a[0].toTensor(), 0, std::nullopt); }},
      {"aten::random_.to", [](Arguments a) { return integers(a[0].toTensor(), 0, a[1].toInt()); }},
      {"aten::random_.from",
       [](Arguments a) {
         return integers(a[0].toTensor(), a[1].toInt(), a[2].toOptional<std::int64_t>());
       }},
      {"aten::randperm.generator_out", randperm_out},
      {"aten::native_dropout", native_dropout},
      {"aten::native_dropout_backward", native_dropout_backward},
  };
  const auto found = kernels.find(c10::toString(name));
  return found != kernels.end() ? found->second : nullptr;
}

}  // namespace detddp::detail
