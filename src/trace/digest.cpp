#include <detddp/digest.h>

#include "trace/hasher.h"

namespace detddp {

std::string digest(at::TensorList tensors) {
  detail::Hasher hasher;
  for (const at::Tensor& tensor : tensors) {
    hasher.tensor(tensor);
  }
  return hasher.hex();
}

std::string digest(const torch::nn::Module& module) {
  return detail::Hasher().module(module).hex();
}

}  // namespace detddp
