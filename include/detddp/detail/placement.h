#pragma once

// Finds the tensors in a shard that detddp moves to its replica's GPU.

#include <ATen/core/Tensor.h>
#include <torch/data/example.h>

#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace detddp::detail {

/// Tensors, numbers, and `Example`s, vectors, pairs and tuples of them. A struct of the user's is
/// not.
template <typename T>
inline constexpr bool kPlaceable =
    std::is_same_v<T, at::Tensor> || std::is_arithmetic_v<T> || std::is_void_v<T>;
template <typename T>
inline constexpr bool kPlaceable<std::vector<T>> = kPlaceable<T>;
template <typename Data, typename Target>
inline constexpr bool kPlaceable<torch::data::Example<Data, Target>> =
    kPlaceable<Data> && kPlaceable<Target>;
template <typename First, typename Second>
inline constexpr bool kPlaceable<std::pair<First, Second>> =
    kPlaceable<First> && kPlaceable<Second>;
template <typename... Ts>
inline constexpr bool kPlaceable<std::tuple<Ts...>> = (kPlaceable<Ts> && ...);

/// Replaces each tensor in a placeable value with `place(tensor)`.
template <typename T, typename Place>
void place_tensors(T& value, const Place& place) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    value = place(value);
  } else if constexpr (requires { value.begin(); }) {
    for (auto&& item : value) {
      place_tensors(item, place);
    }
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply([&](auto&... items) { (place_tensors(items, place), ...); }, value);
  } else if constexpr (requires { (value.data); }) {
    place_tensors(value.data, place);
    if constexpr (requires { (value.target); }) {
      place_tensors(value.target, place);
    }
  }
}

}  // namespace detddp::detail
