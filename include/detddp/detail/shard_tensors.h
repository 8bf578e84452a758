#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/Tensor.h>

#include <ranges>
#include <tuple>
#include <type_traits>
#include <vector>

namespace detddp::detail {

/// Appends the tensors and numbers in a shard, for a trace. It finds them in `Example`, ranges,
/// tuples and optionals, and in whatever a struct's own `tensors()` returns.
template <typename T>
void collect_tensors(const T& value, std::vector<at::Tensor>& tensors) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    tensors.push_back(value);
  } else if constexpr (std::is_arithmetic_v<T>) {
    tensors.push_back(c10::scalar_to_tensor(value));
  } else if constexpr (requires { value.tensors(); }) {
    collect_tensors(value.tensors(), tensors);
  } else if constexpr (std::ranges::range<const T>) {
    for (const auto& item : value) {
      if constexpr (!std::is_same_v<std::decay_t<decltype(item)>, T>) {  // As in a path.
        collect_tensors(item, tensors);
      }
    }
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply([&](const auto&... items) { (collect_tensors(items, tensors), ...); }, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) {
      collect_tensors(*value, tensors);
    }
  } else if constexpr (requires { (value.data); }) {
    collect_tensors(value.data, tensors);
    if constexpr (requires { (value.target); }) {
      collect_tensors(value.target, tensors);
    }
  }
}

}  // namespace detddp::detail
