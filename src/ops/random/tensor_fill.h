#pragma once

// Random fills of dense tensors, the same on every device. An element's value depends on its
// row-major index, whatever the strides. Arguments are already checked. Half precision is computed
// in float and rounded.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <tuple>

#include "kernels/philox.h"

namespace detddp::detail {

void fill_uniform(const at::Tensor& self, const Draw& draw, double low, double high);
void fill_normal(const at::Tensor& self, const Draw& draw, double mean, double deviation);
void fill_exponential(const at::Tensor& self, const Draw& draw, double rate);
void fill_bernoulli(const at::Tensor& self, const Draw& draw, double p);
/// `p` is a float64 tensor of the same shape.
void fill_bernoulli(const at::Tensor& self, const Draw& draw, const at::Tensor& p);
/// A `count` of 0 stands for 2^64.
void fill_integers(const at::Tensor& self, const Draw& draw, std::int64_t low, std::uint64_t count);
void fill_permutation(const at::Tensor& self, const Draw& draw);

/// The output and the mask of kept elements, which equals `fill_bernoulli` with 1 - p.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, const Draw& draw, double p);

/// `input * keep * scale`, with the strides of `input`. `keep` is a bool tensor of its shape.
at::Tensor apply_mask(const at::Tensor& input, const at::Tensor& keep, double scale);

}  // namespace detddp::detail
