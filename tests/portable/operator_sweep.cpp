// Prints a digest of each of many operators at level Portable, for comparing processors.
// `operator_sweep late` only starts that level, after it has computed.

#include <detddp/detddp.h>
#include <torch/torch.h>

#include <iostream>

#include "support/error.h"

namespace detddp::test {
namespace {

namespace functional = torch::nn::functional;
using at::Tensor;

// Which NaN an invalid operation gives is not promised.
void print(const std::string& name, at::ScalarType type, const std::vector<Tensor>& results) {
  std::vector<Tensor> numbers;
  for (const Tensor& result : results) {
    const Tensor real = result.is_complex() ? torch::view_as_real(result.resolve_conj()) : result;
    numbers.push_back(real.detach().nan_to_num(0.5, INFINITY, -INFINITY));
  }
  std::cout << name << ' ' << type << ' ' << digest(numbers) << '\n';
}

// Every operator that LibTorch tags as pointwise, and that takes tensors and numbers.
void sweep_pointwise(at::ScalarType type) {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorName> names = dispatcher.getAllOpNames();
  std::ranges::sort(names, {}, [](const c10::OperatorName& name) { return c10::toString(name); });
  const Tensor values = (torch::randn({4, 101}) * torch::randn({4, 101}).exp()).to(type);
  for (const c10::OperatorName& name : names) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !op->hasTag(at::Tag::pointwise) || op->schema().is_mutable()) {
      continue;
    }
    torch::jit::Stack stack;
    for (const c10::Argument& argument : op->schema().arguments()) {
      const c10::TypeKind kind = argument.type()->kind();
      const c10::IValue number = kind == c10::TypeKind::IntType ? c10::IValue(2) : c10::IValue(1.5);
      stack.push_back(kind == c10::TypeKind::TensorType
                          ? c10::IValue(values[std::ssize(stack) % 4])
                          : argument.default_value().value_or(number));
    }
    try {
      op->callBoxed(stack);
      print(c10::toString(name), type, {stack.front().toTensor()});
    } catch (const c10::Error&) {
      continue;  // It takes other arguments or dtypes.
    }
  }
}

using Layer = std::pair<const char*, std::function<Tensor(const Tensor&)>>;

#define LAYER(call) Layer(#call, [](const Tensor& x) { return call; })

Tensor labels(const Tensor& x) { return x.detach().argmax(1); }
Tensor like(const Tensor& x, at::IntArrayRef sizes) { return torch::randn(sizes).to(x.dtype()); }

Tensor recur(auto layer, const Tensor& x) {
  layer->to(x.scalar_type());
  return std::get<0>(layer(x.flatten(2)));
}

// What a TorchScript transformer runs in eval mode.
Tensor encode_quickly(const Tensor& x) {
  const torch::NoGradGuard no_grad;
  const auto matrix = [&](std::int64_t rows) { return like(x, {rows, 100}) / 10; };
  const auto vector = [&](std::int64_t size) { return like(x, {size}); };
  return at::_transformer_encoder_layer_fwd(x.flatten(2), 100, 4, matrix(300), vector(300),
                                            matrix(100), vector(100), true, false, 1e-5,
                                            vector(100), vector(100), vector(100), vector(100),
                                            matrix(100), vector(100), matrix(100), vector(100));
}

// Each takes a tensor of shape [3, 6, 10, 10].
std::vector<Layer> layers() {
  return {
      LAYER(x.sum(1) + x.mean({2, 3}).sum() + x.prod(0).sum()),
      LAYER(x.var(2) + x.std(3) + x.norm(2, 2) + x.norm(3, 3)),
      LAYER(x.cumsum(2) + x.cumprod(3) + x.logcumsumexp(1)),
      LAYER(x.softmax(1) + x.softmax(3) + x.log_softmax(1) + x.log_softmax(3)),
      LAYER(x.logsumexp(3) + x.amax(3) + std::get<0>(x.median(3))),
      LAYER(std::get<0>(x.round().sort(3)) * std::get<1>(x.topk(10))),
      LAYER(torch::gelu(x) + torch::gelu(x, "tanh") + torch::silu(x) + torch::mish(x)),
      LAYER(torch::elu(x) + torch::softplus(x) + torch::hardswish(x) + torch::log_sigmoid(x)),
      LAYER(torch::glu(x, 1) + torch::prelu(x, like(x, {6})).sum()),
      LAYER(x.tanh() + x.sigmoid() + x.erf() + x.abs().rsqrt() + x.abs().pow(0.3)),
      LAYER(torch::layer_norm(x, {10, 10}, like(x, {10, 10})) + torch::rms_norm(x, {10})),
      LAYER(torch::group_norm(x, 2) + functional::instance_norm(x)),
      LAYER(torch::batch_norm(x, {}, {}, {}, {}, true, 0.1, 1e-5, false)),
      LAYER(torch::batch_norm(x.to(at::MemoryFormat::ChannelsLast), {}, {}, {}, {}, true, 0.1, 1e-5,
                              false)),
      LAYER(torch::max_pool2d(x, 2) + torch::avg_pool2d(x, 2) +
            torch::adaptive_avg_pool2d(x, {5, 5})),
      LAYER(torch::upsample_bilinear2d(x, {13, 7}, false) +
            torch::upsample_bicubic2d(x, {13, 7}, true)),

      LAYER(torch::reflection_pad2d(x, {1, 2, 1, 2}) + torch::replication_pad2d(x, {2, 1, 2, 1})),
      LAYER(torch::conv2d(x, like(x, {8, 3, 3, 3}), like(x, {8}), 2, 1, 1, 2)),
      LAYER(torch::conv_transpose2d(x, like(x, {6, 4, 3, 3}), {}, 2)),
      LAYER(x.flatten(1).mm(like(x, {600, 33})) + torch::einsum("abcd,abcd->a", {x, x}).sum()),
      LAYER(x.flatten(1).mv(like(x, {600})) + x.flatten().dot(x.flatten())),
      LAYER(torch::scaled_dot_product_attention(x, x, x) +
            torch::scaled_dot_product_attention(x, x, x, {}, 0.2, true)),
      LAYER(x.flatten(2) * encode_quickly(x)),
      LAYER(recur(torch::nn::LSTM(100, 20), x) + recur(torch::nn::GRU(100, 20), x)),
      LAYER(functional::cross_entropy(x, labels(x)) +
            functional::cross_entropy(x.flatten(2).sum(2), labels(x.flatten(2).sum(2)))),
      LAYER(torch::mse_loss(x, x.flip(0)) + torch::huber_loss(x, x.flip(1)) +
            torch::binary_cross_entropy(x.sigmoid(), x.flip(0).sigmoid().detach())),
      LAYER(torch::embedding(x.flatten(0, 2), labels(x)) +
            x.gather(1, labels(x).unsqueeze(1)).sum()),
      LAYER(x.index_add(1, labels(x)[0][0].narrow(0, 0, 6), x) +
            x.scatter_add(1, x.gt(0).to(at::kLong), x)),
      LAYER(torch::cdist(x[0], x[1], 1.5) + torch::cosine_similarity(x[0], x[1], 0)),
      LAYER(x * torch::poisson(x.detach().abs()) * torch::empty_like(x).cauchy_() *
            torch::empty_like(x).log_normal_())};
}

void sweep_layers(at::ScalarType type) {
  for (const auto& [name, layer] : layers()) {
    const Tensor input = torch::randn({3, 6, 10, 10}).to(type).requires_grad_();
    try {
      const Tensor output = layer(input);
      output.backward(like(output, output.sizes()));
      print(name, type, {output, input.grad()});
    } catch (const std::exception&) {
      // Some have no bfloat16 form, or are refused in it.
      if (type != at::kBFloat16) {
        throw;
      }
    }
  }
}

}  // namespace
}  // namespace detddp::test

int main(int argc, char** /*argv*/) try {
  const bool late = argc > 1;
  if (late) {
    torch::ones({64, 64}).mm(torch::ones({64, 64})).sqrt();
  }
  const detddp::Job job(detddp::JobOptions(1, 1).level(detddp::Level::Portable));
  for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kBFloat16}) {
    if (!late) {
      detddp::test::sweep_pointwise(type);
      detddp::test::sweep_layers(type);
    }
  }
} catch (...) {
  std::cerr << detddp::detail::describe(std::current_exception()) + "\n";
  return 1;
}
