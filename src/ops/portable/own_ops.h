#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/operator_name.h>

#include <vector>

namespace detddp::detail {

/// Takes an operator's arguments. Returns its results, or none if it leaves these to LibTorch.
using PortableKernel = std::vector<c10::IValue> (*)(c10::ArrayRef<c10::IValue> arguments);

/// Null unless level Portable computes this operator itself.
PortableKernel portable_kernel(const c10::OperatorName& name);

}  // namespace detddp::detail
