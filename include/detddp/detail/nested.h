#pragma once

// Finds the tensors in a user's shards, arguments and results.

#include <ATen/ScalarOps.h>
#include <ATen/core/Tensor.h>
#include <torch/data/example.h>

#include <concepts>
#include <cstddef>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace detddp::detail {

using Tensors = std::vector<at::Tensor>;

/// Calls `visit` on each part of `value` that it accepts. It looks inside the others: ranges,
/// tuples, optionals, `Example`s, and whatever a struct's own `tensors()` returns.
template <typename T, typename Visit>
void for_each_leaf(T& value, const Visit& visit) {
  if constexpr (std::invocable<const Visit&, T&>) {
    visit(value);
  } else if constexpr (requires { value.tensors(); }) {
    auto&& tensors = value.tensors();
    for_each_leaf(tensors, visit);
  } else if constexpr (std::ranges::range<T>) {
    // The parts of a path are paths again.
    if constexpr (!std::same_as<std::ranges::range_value_t<T>, std::remove_const_t<T>>) {
      for (auto&& item : value) {
        for_each_leaf(item, visit);
      }
    }
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply([&](auto&... items) { (for_each_leaf(items, visit), ...); }, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) {
      auto&& item = *value;
      for_each_leaf(item, visit);
    }
  } else if constexpr (requires { (value.data); }) {
    for_each_leaf(value.data, visit);
    if constexpr (requires { (value.target); }) {
      for_each_leaf(value.target, visit);
    }
  }
}

/// Replaces each tensor in `value` with `map(tensor)`.
template <typename T, typename Map>
void map_tensors(T& value, const Map& map) {
  for_each_leaf(value, [&](std::same_as<at::Tensor> auto& tensor) { tensor = map(tensor); });
}

/// Appends the tensors and numbers in a shard, for a trace.
template <typename T>
void collect_tensors(const T& shard, Tensors& tensors) {
  for_each_leaf(shard, [&]<typename Leaf>(const Leaf& leaf)
                  requires(std::same_as<Leaf, at::Tensor> || std::is_arithmetic_v<Leaf>)
                {
                  if constexpr (std::is_arithmetic_v<Leaf>) {
                    tensors.push_back(c10::scalar_to_tensor(leaf));
                  } else {
                    tensors.push_back(leaf);
                  }
                });
}

/// Whether detddp moves a shard of this type to its replica's GPU: tensors, numbers, and
/// `Example`s, vectors, pairs and tuples of them. It cannot know all the tensors in a struct of the
/// user's.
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

template <typename T>
inline constexpr bool kOnlyTensors = std::is_same_v<T, at::Tensor>;
template <typename... Ts>
inline constexpr bool kOnlyTensors<std::tuple<Ts...>> = (kOnlyTensors<Ts> && ...);

template <typename T>
inline constexpr bool kIsExample = std::is_same_v<std::remove_cvref_t<T>, torch::data::Example<>>;

/// A tuple's first item, or anything else itself.
template <typename T>
auto& first_of(T&& value) {
  if constexpr (requires { std::tuple_size<std::remove_cvref_t<T>>::value; }) {
    return std::get<0>(value);
  } else {
    return value;
  }
}

template <typename... Ts>
Tensors tensors_in(const Ts&... outputs) {
  static_assert(
      ((kOnlyTensors<Ts> || std::is_same_v<Ts, Tensors> ||
        std::is_same_v<Ts, std::pair<at::Tensor, at::Tensor>>) &&
       ...),
      "DetDDP: a callback's outputs are tensors with a row for each sample; give totals to "
      "replica.record(name, sum)");
  Tensors tensors;
  (for_each_leaf(outputs,
                 [&](const std::same_as<at::Tensor> auto& each) { tensors.push_back(each); }),
   ...);
  return tensors;
}

/// Whether `DetDDP::forward` cuts the tensors inside an argument of this type. Any other argument
/// goes to every replica whole.
template <typename T>
inline constexpr bool kIsCutInside =
    std::is_same_v<T, Tensors> || requires(T value) { value.has_value(), *value; };
template <typename... Ts>
inline constexpr bool kIsCutInside<std::tuple<Ts...>> = true;

template <typename T, typename Visit>
void for_each_cut_tensor(T& value, const Visit& visit) {
  for_each_leaf(value, [&]<typename Leaf>(Leaf& leaf)
                  requires(!kIsCutInside<Leaf>)
                {
                  if constexpr (std::same_as<Leaf, at::Tensor>) {
                    visit(leaf);
                  }
                });
}

template <typename T>
Tensors flatten(T value) {
  Tensors tensors;
  for_each_cut_tensor(value, [&](at::Tensor& tensor) { tensors.push_back(std::move(tensor)); });
  return tensors;
}

/// `value`, with `tensors` in place of those that `flatten` finds.
template <typename T>
T with_tensors(T value, const Tensors& tensors) {
  std::size_t next = 0;
  for_each_cut_tensor(value, [&](at::Tensor& tensor) { tensor = tensors.at(next++); });
  return value;
}

}  // namespace detddp::detail
