#include "engine/tensor_spec.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <array>
#include <utility>

#include "device/sum.h"

namespace detddp::detail {
namespace {

constexpr std::uintptr_t kAlignment = 64;

SumType sum_type_of(at::ScalarType type) {
  if (type == at::kLong) {
    return SumType::Int64;
  }
  return c10::toRealValueType(type) == at::kDouble ? SumType::Float64 : SumType::Float32;
}

}  // namespace

at::ScalarType sum_type(at::ScalarType type) {
  if (c10::isIntegralType(type, /*includeBool=*/true)) {
    return at::kLong;
  }
  if (type == at::kDouble || type == at::kComplexDouble) {
    return type;
  }
  return c10::isComplexType(type) ? at::kComplexFloat : at::kFloat;
}

bool is_writable(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 &&
         tensor.storage().resizable() && tensor.storage().nbytes() == tensor.nbytes() &&
         reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % kAlignment == 0;
}

TensorSpec::TensorSpec(at::IntArrayRef sizes, at::ScalarType type)
    : sizes_(sizes),
      strides_(c10::contiguous_strides(sizes)),
      type_(detail::sum_type(type)),
      sum_type_(sum_type_of(type_)),
      count_(c10::multiply_integers(sizes) * (c10::isComplexType(type_) ? 2 : 1)) {}

TensorSpec TensorSpec::like(const at::Tensor& tensor) {
  TensorSpec spec(tensor.sizes(), tensor.scalar_type());
  if (tensor.is_non_overlapping_and_dense()) {
    spec.strides_ = at::DimVector(tensor.strides());
  }
  return spec;
}

at::Tensor TensorSpec::allocate(c10::Device device) const {
  return device.is_cpu() ? at::Tensor(at::detail::empty_strided_cpu(sizes_, strides_, type_))
                         : at::empty_strided(sizes_, strides_, at::device(device).dtype(type_));
}

at::Tensor TensorSpec::conform(at::Tensor value) const {
  bool conforms = value.scalar_type() == type_ && !value.is_conj() && !value.is_neg() &&
                  !value._is_zerotensor() && value.sizes() == at::IntArrayRef(sizes_);
  for (std::size_t dim = 0; conforms && dim < sizes_.size(); ++dim) {
    conforms = sizes_[dim] <= 1 || value.strides()[dim] == strides_[dim];
  }
  return conforms ? std::move(value) : allocate(value.device()).copy_(value);
}

at::Tensor TensorSpec::add(at::Tensor left, at::Tensor right) const {
  const std::array<Operand, 2> operands{{{0, bytes_of(left)}, {1, bytes_of(right)}}};
  at::Tensor out;
  if (is_writable(left)) {
    out = std::move(left);
  } else {
    out = is_writable(right) ? std::move(right) : allocate(left.device());
  }
  sum_on(out.device(), sum_type_, operands, count_, bytes_of(out));
  return out;
}

at::Tensor TensorSpec::sum(std::span<const Partial<at::Tensor>> values, c10::Device device) const {
  std::vector<at::Tensor> moved;
  std::vector<Operand> operands;
  for (const auto& [rank, value] : values) {
    operands.push_back({rank, bytes_of(moved.emplace_back(conform(value.to(device))))});
  }
  at::Tensor total = allocate(device);
  sum_on(device, sum_type_, operands, count_, bytes_of(total));
  return total;
}

at::Tensor TensorSpec::own(at::Tensor value) const {
  if (!is_writable(value)) {
    return allocate(value.device()).copy_(value);
  }
  return value.strides() == at::IntArrayRef(strides_) ? std::move(value)
                                                      : value.as_strided(sizes_, strides_).detach();
}

}  // namespace detddp::detail
