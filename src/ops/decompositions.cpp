#include "ops/decompositions.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <string>
#include <vector>

#include "device/accelerator.h"
#include "ops/overrides.h"

namespace detddp::detail {
namespace {

using Operands = c10::ArrayRef<c10::IValue>;
using Outputs = std::vector<c10::IValue>;

// An axis's matrix is dense, and takes 256 MiB in float32 at this length.
constexpr std::int64_t kMaxResampledLength = 8192;

// Only the reduction uses atomics, so the losses are taken one by one and summed. `a` is (input,
// target, weight, reduction, ignored index).
at::Tensor total_loss(const at::Tensor& scores, Operands a) {
  return std::get<0>(at::nll_loss2d_forward(scores, a[1].toTensor(), a[2].toOptional<at::Tensor>(),
                                            at::Reduction::None, a[4].toInt()))
      .sum(at::toOpMathType(scores.scalar_type()));
}

// With every score -1, each loss is its target's weight.
at::Tensor total_weight(Operands a) {
  const at::Tensor& input = a[0].toTensor();
  return total_loss(at::full({}, -1, input.options()).expand(input.sizes()), a);
}

Outputs nll_loss2d(Operands a) {
  const at::Tensor& input = a[0].toTensor();
  const std::int64_t reduction = a[3].toInt();
  if (reduction == at::Reduction::None) {
    return {};
  }
  const at::Tensor loss = total_loss(input, a);
  const at::Tensor weight = total_weight(a);
  return {(reduction == at::Reduction::Mean ? loss / weight : loss).to(input.scalar_type()),
          weight.to(input.scalar_type())};
}

// The saved total weight has the input's dtype, and one image's pixels overflow float16.
Outputs nll_loss2d_backward(Operands gradient_first) {
  const at::Tensor& gradient = gradient_first[0].toTensor();
  const Operands a = gradient_first.slice(1);
  if (a[3].toInt() != at::Reduction::Mean || !c10::isReducedFloatingType(gradient.scalar_type())) {
    return {};
  }
  return {at::nll_loss2d_backward((gradient / total_weight(a)).to(gradient.scalar_type()),
                                  a[0].toTensor(), a[1].toTensor(), a[2].toOptional<at::Tensor>(),
                                  at::Reduction::Sum, a[4].toInt(), a[5].toTensor())};
}

// Resampling multiplies each axis by a matrix, so its backward pass multiplies by the transposes.
// `forward(input, output sizes, settings...)` yields the matrices, when it is given an identity.
// `settings` are align_corners and each axis's scale, or none.
Outputs resample_backward(const c10::OperatorHandle& forward, const at::Tensor& gradient,
                          at::IntArrayRef input_sizes, Operands settings) {
  const std::int64_t axes = std::ssize(input_sizes);
  const std::int64_t first_axis = gradient.dim() - axes;
  if (first_axis < 1) {
    return {};
  }
  const at::IntArrayRef output_sizes = gradient.sizes().slice(first_axis);
  if (std::max(std::ranges::max(input_sizes), std::ranges::max(output_sizes)) >
      kMaxResampledLength) {
    return {};
  }
  at::Tensor result = gradient.to(at::toOpMathType(gradient.scalar_type()));
  for (std::int64_t axis = 0; axis < axes; ++axis) {
    const std::int64_t length = input_sizes[axis];
    std::vector<std::int64_t> shape(2 + axes, 1);
    shape[1] = shape[2 + axis] = length;
    // Kernels ignore their scales if no size changes, so one changes here if one does in the call.
    std::vector<std::int64_t> sizes(axes, input_sizes == output_sizes ? 1 : 2);
    sizes[axis] = output_sizes[axis];

    torch::jit::Stack stack{at::eye(length, result.options()).view(shape), sizes};
    if (!settings.empty()) {
      // Only this axis's scale. With the others, CUDA's kernels would read past their one value.
      stack.push_back(settings.front());
      stack.resize(stack.size() + axes);
      torch::jit::peek(stack, axis, axes) = settings[1 + axis];
    }
    forward.callBoxed(stack);
    const at::Tensor matrix = stack.front()
                                  .toTensor()
                                  .movedim(2 + axis, -1)
                                  .reshape({length, -1, sizes[axis]})
                                  .select(1, 0);
    result =
        result.movedim(first_axis + axis, -1).matmul(matrix.t()).movedim(-1, first_axis + axis);
  }
  return {result.to(gradient.scalar_type()).contiguous(gradient.suggest_memory_format())};
}

c10::OperatorHandle aten_operator(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), "");
}

// `decomposition` returns nothing to leave a call to LibTorch.
template <typename Decomposition>
void decompose(const std::string& name, const Decomposition& decomposition) {
  add_override(
      aten_operator(name), [decomposition](const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                           torch::jit::Stack& stack) {
        if (keys.highestPriorityTypeId() != gpu_key() ||
            !at::globalContext().deterministicAlgorithms()) {
          return false;
        }
        const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
        Outputs results = decomposition(torch::jit::last(stack, op.schema().arguments().size()));
        if (results.empty()) {
          return false;
        }
        return_results(op, stack, std::move(results));
        return true;
      });
}

bool register_decompositions() {
  decompose("nll_loss2d_forward", nll_loss2d);
  decompose("nll_loss2d_backward", nll_loss2d_backward);
  for (const std::string name :
       {"upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d",
        "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}) {
    // (gradient, output sizes, input sizes, align_corners, scales...)
    decompose(name + "_backward", [forward = aten_operator(name)](Operands a) {
      const std::vector<std::int64_t> sizes = a[2].toIntVector();
      return resample_backward(forward, a[0].toTensor(), at::IntArrayRef(sizes).slice(2),
                               a.slice(3));
    });
  }
  for (const std::int64_t axes : {2, 3}) {
    const std::string name = "_adaptive_avg_pool" + std::to_string(axes) + "d";
    // (gradient, input)
    decompose(name + "_backward", [forward = aten_operator(name), axes](Operands a) {
      const at::IntArrayRef sizes = a[1].toTensor().sizes();
      return resample_backward(forward, a[0].toTensor(), sizes.slice(sizes.size() - axes), {});
    });
  }
  return true;
}

}  // namespace

void install_decompositions() {
  [[maybe_unused]] static const bool installed = register_decompositions();
}

}  // namespace detddp::detail
