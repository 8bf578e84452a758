#pragma once

#include <detddp/detddp.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "support/error.h"

namespace detddp::test {

using Words = std::initializer_list<std::string_view>;

/// Same dtype, shape and bytes. Two undefined tensors are the same.
testing::AssertionResult same_bits(const at::Tensor& a, const at::Tensor& b);

/// Within `tolerance` times the reference's largest magnitude.
testing::AssertionResult close_to(const at::Tensor& value, const at::Tensor& reference,
                                  double tolerance);

/// Every parameter's gradient is close to the reference's, or both are undefined.
testing::AssertionResult same_gradients(const torch::nn::Module& module,
                                        const torch::nn::Module& reference, double tolerance);

testing::AssertionResult mentions(const std::string& text, Words words);

/// `call` throws an `Expected`, and the message has all the words.
template <typename Expected = Error>
testing::AssertionResult refused(const std::function<void()>& call, Words words) {
  try {
    call();
  } catch (const Expected&) {
    return mentions(detail::describe(std::current_exception()), words);
  } catch (const std::exception& other) {
    return testing::AssertionFailure()
           << "a " << c10::demangle(typeid(other).name())
           << " was thrown: " << detail::describe(std::current_exception());
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace detddp::test
