#include <c10/util/Type.h>
#include <detddp/digest.h>

#include <bit>

#include "optim/optimizer_state.h"
#include "support/error.h"
#include "trace/hasher.h"

namespace detddp {
namespace {

using detail::Hasher;

template <typename Value>
void hash_state(Hasher& hasher, const Value& value) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    hasher.tensor(value);
  } else if constexpr (std::is_same_v<Value, double>) {
    hasher.integer(std::bit_cast<std::int64_t>(value));
  } else if constexpr (std::is_integral_v<Value>) {
    hasher.integer(value);
  } else if constexpr (requires { value.has_value(); }) {
    hash_state(hasher, value.value_or(typename Value::value_type{}));
  } else if constexpr (requires { value.size(); }) {
    hasher.integer(std::ssize(value));
    for (const auto& item : value) {
      hash_state(hasher, item);
    }
  } else {
    std::apply([&](const auto&... items) { (hash_state(hasher, items), ...); }, value);
  }
}

}  // namespace

std::string digest(const torch::nn::Module& module, const torch::optim::Optimizer& optimizer) {
  const detail::OptimizerKind* kind = detail::find_kind(optimizer);
  if (kind == nullptr) {
    detail::fail(
        "digest: ", c10::demangle(typeid(optimizer).name()),
        " is not one of LibTorch's optimizers, so its state is unknown; pass its tensors yourself");
  }
  Hasher hasher;
  hasher.module(module);
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (state == optimizer.state().end()) {
        hasher.text("none");
        continue;
      }
      for (const detail::OptimizerField& field : kind->state(*state->second)) {
        hasher.text(field.name);
        std::visit([&](const auto* value) { hash_state(hasher, *value); }, field.value);
      }
    }
  }
  return hasher.hex();
}

}  // namespace detddp
