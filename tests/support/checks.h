#pragma once

#include <detddp/detddp.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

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

/// `call` throws, and the message has all the words.
testing::AssertionResult refused(const std::function<void()>& call, Words words);

}  // namespace detddp::test
