#include "ops/portable/product.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>

#include "kernels/cpu/product.h"

namespace detddp::detail {
namespace {

// Multiplications that repay a second intra-op thread.
constexpr std::int64_t kProductGrain = 1 << 20;

template <typename T>
Matrix<T> matrix_in(const at::Tensor& tensor, std::int64_t batch) {
  return {tensor.data_ptr<float>() + (batch * tensor.stride(0)), tensor.size(-2), tensor.size(-1),
          tensor.stride(-2), tensor.stride(-1)};
}

at::Tensor as_float(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat ? tensor : tensor.to(at::kFloat);
}

at::DimVector result_sizes(const Product& product) {
  at::DimVector sizes(product.left.sizes());
  sizes.back() = product.right.size(-1);
  return sizes;
}

// Intra-op threads share out the rows, which cannot change a bit.
void multiply_batches(const at::Tensor& left, const at::Tensor& right, const at::Tensor& out) {
  const std::int64_t rows = out.size(-2);
  const std::int64_t grain = 1 + (kProductGrain / (out.size(-1) * left.size(-1)));
  at::parallel_for(0, out.numel() / out.size(-1), grain, [&](std::int64_t next, std::int64_t end) {
    while (next < end) {
      const std::int64_t batch = next / rows;
      const std::int64_t row = next % rows;
      const std::int64_t height = std::min(rows - row, end - next);
      multiply(matrix_in<const float>(left, batch).block(row, 0, height, left.size(-1)),
               matrix_in<const float>(right, batch),
               matrix_in<float>(out, batch).block(row, 0, height, out.size(-1)), ChainStart::Zero);
      next += height;
    }
  });
}

}  // namespace

bool computes_in_float(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         (type == at::kFloat || type == at::kHalf || type == at::kBFloat16);
}

bool Product::suits_kernel(std::int64_t dims) const {
  const auto is_like_left = [&](const at::Tensor& tensor) {
    return computes_in_float(tensor) && tensor.dtype() == left.dtype();
  };
  return is_like_left(left) && is_like_left(right) && left.dim() == dims && right.dim() == dims &&
         left.size(-1) == right.size(-2) && (dims == 2 || left.size(0) == right.size(0)) &&
         (!addend.defined() ||
          (is_like_left(addend) && at::is_expandable_to(addend.sizes(), result_sizes(*this))));
}

at::Tensor Product::compute() const {
  const at::Tensor out = at::detail::empty_cpu(result_sizes(*this), at::kFloat);
  if (left.size(-1) == 0) {
    out.zero_();
  } else if (out.numel() > 0) {
    multiply_batches(as_float(left.resolve_neg()), as_float(right.resolve_neg()), out);
  }
  if (!alpha.equal(1)) {
    out.mul_(alpha);
  }
  // As in LibTorch, a beta of 0 ignores the addend, and any NaN in it.
  if (addend.defined() && !beta.equal(0)) {
    out.add_(beta.equal(1) ? as_float(addend) : as_float(addend) * beta);
  }
  return left.scalar_type() == at::kFloat ? out : out.to(left.scalar_type());
}

}  // namespace detddp::detail
