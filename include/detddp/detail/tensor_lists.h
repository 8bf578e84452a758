#pragma once

// Turns the arguments and results of a module's forward() into flat tensor lists, and back.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace detddp::detail {

using Tensors = std::vector<at::Tensor>;

template <typename T>
inline constexpr bool kIsTuple = false;
template <typename... Ts>
inline constexpr bool kIsTuple<std::tuple<Ts...>> = true;

template <typename T>
inline constexpr bool kOnlyTensors = std::is_same_v<T, at::Tensor>;
template <typename... Ts>
inline constexpr bool kOnlyTensors<std::tuple<Ts...>> = (kOnlyTensors<Ts> && ...);

/// Calls `visit` on each tensor in `value`, looking into tuples, vectors and optionals.
template <typename T, typename Visit>
void for_each_tensor(T& value, const Visit& visit) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    visit(value);
  } else if constexpr (kIsTuple<T>) {
    std::apply([&](auto&... items) { (for_each_tensor(items, visit), ...); }, value);
  } else if constexpr (std::is_same_v<T, Tensors>) {
    for (at::Tensor& item : value) {
      visit(item);
    }
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) {
      for_each_tensor(*value, visit);
    }
  }
}

template <typename T>
Tensors flatten(T value) {
  Tensors tensors;
  for_each_tensor(value, [&](at::Tensor& tensor) { tensors.push_back(std::move(tensor)); });
  return tensors;
}

/// `value`, with `tensors` in place of its own.
template <typename T>
T with_tensors(T value, const Tensors& tensors) {
  std::size_t next = 0;
  for_each_tensor(value, [&](at::Tensor& tensor) { tensor = tensors.at(next++); });
  return value;
}

}  // namespace detddp::detail
