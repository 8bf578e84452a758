#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace detddp {

/// 32 hex digits over the tensors' dtypes, shapes and bytes. Strides do not count.
std::string digest(at::TensorList tensors);

/// The digest of a module's named parameters and buffers.
std::string digest(const torch::nn::Module& module);

/// The digest of a module's parameters and buffers, and of the optimizer's state.
std::string digest(const torch::nn::Module& module, const torch::optim::Optimizer& optimizer);

}  // namespace detddp
