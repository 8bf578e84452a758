#include "support/checks.h"

#include <cstring>

namespace detddp::test {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

AssertionResult same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (!a.defined() || !b.defined()) {
    return a.defined() == b.defined() ? AssertionSuccess()
                                      : AssertionFailure() << "one is undefined";
  }
  if (a.dtype() != b.dtype() || a.sizes() != b.sizes()) {
    return AssertionFailure() << a.dtype() << a.sizes() << " against " << b.dtype() << b.sizes();
  }
  const at::Tensor x = a.cpu().contiguous();
  const at::Tensor y = b.cpu().contiguous();
  if (x.numel() > 0 && std::memcmp(x.data_ptr(), y.data_ptr(), x.nbytes()) != 0) {
    return AssertionFailure() << "the bytes differ";
  }
  return AssertionSuccess();
}

AssertionResult close_to(const at::Tensor& value, const at::Tensor& reference, double tolerance) {
  if (!value.defined() || value.sizes() != reference.sizes()) {
    return AssertionFailure() << "undefined, or of another shape";
  }
  const at::Tensor exact = reference.detach().cpu().to_dense().to(at::kDouble);
  const auto error =
      (value.detach().cpu().to_dense().to(at::kDouble) - exact).abs().max().item<double>();
  const auto scale = exact.abs().max().item<double>();
  return error <= tolerance * scale ? AssertionSuccess()
                                    : AssertionFailure() << "off by " << error << " in " << scale;
}

AssertionResult same_gradients(const torch::nn::Module& module, const torch::nn::Module& reference,
                               double tolerance) {
  const auto expected = reference.named_parameters();
  for (const auto& parameter : module.named_parameters()) {
    const at::Tensor& wanted = expected[parameter.key()].grad();
    AssertionResult result = wanted.defined() ? close_to(parameter->grad(), wanted, tolerance)
                                              : same_bits(parameter->grad(), wanted);
    if (!result) {
      return result << " for " << parameter.key();
    }
  }
  return AssertionSuccess();
}

AssertionResult mentions(const std::string& text, Words words) {
  for (const std::string_view word : words) {
    if (text.find(word) == std::string::npos) {
      return AssertionFailure() << "no \"" << word << "\" in: " << text;
    }
  }
  return AssertionSuccess();
}

}  // namespace detddp::test
