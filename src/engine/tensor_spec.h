#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "kernels/cpu/sum.h"

namespace detddp::detail {

/// The dtype that values of `type` are summed, and partial sums travel, in.
at::ScalarType sum_type(at::ScalarType type);

/// The shape, strides and dtype in which one tensor is summed over replicas.
class TensorSpec {
 public:
  /// Has the tensor's shape, its strides if they are dense, and its `sum_type`.
  static TensorSpec like(const at::Tensor& tensor);
  /// Row-major.
  TensorSpec(at::IntArrayRef sizes, at::ScalarType type);

  SumType sum_type() const { return sum_type_; }
  /// A complex element counts twice.
  std::int64_t count() const { return count_; }

  at::Tensor allocate(c10::Device device) const;
  /// `value` as specified, copied only if it is not already.
  at::Tensor conform(at::Tensor value) const;
  /// `left + right`, in the memory of one of them where that is allowed.
  at::Tensor add(at::Tensor left, at::Tensor right) const;
  /// The tree's sum of values on any devices, in new memory on `device`.
  at::Tensor sum(std::span<const Partial<at::Tensor>> values, c10::Device device) const;
  /// A conforming `value` as a result: with memory of its own, and exactly these strides.
  at::Tensor own(at::Tensor value) const;

  bool operator==(const TensorSpec&) const = default;

 private:
  at::DimVector sizes_;
  at::DimVector strides_;
  at::ScalarType type_;
  SumType sum_type_;
  std::int64_t count_;
};

/// Whether nothing else can see the tensor's memory, and it fills its own allocation.
/// Which tensor a sum lands in depends on the layout, and alignment can change later bits.
bool is_writable(const at::Tensor& tensor);

inline std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(tensor.data_ptr());
}

}  // namespace detddp::detail
