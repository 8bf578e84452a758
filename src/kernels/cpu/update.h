#pragma once

// Optimizer updates over flat arrays. Each element goes through the same correctly rounded
// operations, none of them fused, so neither the vector width nor a chunk's bounds can change a
// bit. The formulas are in docs/formats.md.

#include <cstdint>
#include <variant>

namespace detddp::detail {

struct SgdRule {
  double rate;
  double decay;
  double momentum;
  double dampening;
  bool nesterov;
  /// The velocity holds nothing yet, and starts as the gradient.
  bool first_step;
};

struct AdamRule {
  /// The learning rate over the first moment's bias correction.
  double step_size;
  /// Adam adds the weight times `decay` to the gradient. AdamW multiplies the weight by `shrink`.
  double decay;
  double shrink;
  double beta1;
  double beta2;
  /// One over the square root of the second moment's bias correction.
  double unbias;
  double eps;
};

using UpdateRule = std::variant<SgdRule, AdamRule>;

/// State that a rule does not keep is null.
template <typename T>
struct UpdateArrays {
  T* weight;
  const T* gradient;
  /// SGD's velocity, or Adam's first moment.
  T* first;
  T* second;
  /// For AMSGrad.
  T* largest_second;
  std::int64_t count;
};

void apply_update(const UpdateRule& rule, const UpdateArrays<float>& arrays);
void apply_update(const UpdateRule& rule, const UpdateArrays<double>& arrays);

}  // namespace detddp::detail
