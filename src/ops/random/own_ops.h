#pragma once

// LibTorch's operators that detddp computes itself, with LibTorch's argument checks.

#include <ATen/core/ivalue.h>
#include <ATen/core/operator_name.h>

#include <vector>

namespace detddp::detail {

/// Takes an operator's arguments in schema order, on dense CPU tensors and inside a scope. Returns
/// its results, or none to leave the call to LibTorch's kernel.
using OwnKernel = std::vector<c10::IValue> (*)(c10::ArrayRef<c10::IValue> arguments);

/// Null if detddp has no kernel for this operator.
OwnKernel own_kernel(const c10::OperatorName& name);

}  // namespace detddp::detail
