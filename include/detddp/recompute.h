#pragma once

#include <detddp/detail/nested.h>

#include <functional>
#include <tuple>
#include <type_traits>
#include <utility>

namespace detddp {

namespace detail {
Tensors recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs);
}

/// Activation checkpointing: returns `function(inputs...)`, frees its activations, and calls it
/// again in the backward pass, with the same random numbers, autocast mode and buffers. Buffers are
/// updated once; outside a replica, only those written in place. The gradients are those of a plain
/// call, also where no input requires one. It must not write to an input that requires a gradient.
///
/// `function` returns a tensor, or a tuple or vector of tensors. It is kept until the backward
/// pass, so it may capture its module by pointer or reference, but no local variable. On CPUs, the
/// backward pass throws `Error` if the second call's result differs. There is no second derivative.
template <typename Function, typename... Inputs>
auto recompute(Function function, Inputs... inputs) {
  using Result = std::decay_t<std::invoke_result_t<Function&, Inputs&...>>;
  constexpr bool kIsList = std::is_same_v<Result, detail::Tensors>;
  static_assert(kIsList || detail::kOnlyTensors<Result>,
                "recompute: the function must return a tensor, or a tuple or vector of tensors");
  std::tuple<Inputs...> arguments(std::move(inputs)...);
  const detail::Tensors tensors = detail::flatten(arguments);
  detail::Tensors outputs = detail::recompute(
      [function = std::move(function),
       rest = detail::with_tensors(std::move(arguments), detail::Tensors(tensors.size()))](
          const detail::Tensors& given) mutable {
        auto whole = detail::with_tensors(rest, given);
        return detail::flatten(std::apply(function, whole));
      },
      tensors);
  if constexpr (kIsList) {
    return outputs;
  } else {
    return detail::with_tensors(Result{}, outputs);
  }
}

}  // namespace detddp
