#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <memory>
#include <type_traits>

namespace detddp::detail {

template <typename T>
concept Holder = std::is_base_of_v<torch::detail::ModuleHolderIndicator, T>;

/// A holder is ruled out first: asking whether one can be called instantiates its forward().
template <typename T>
concept ModuleFactory = !Holder<T> && std::invocable<T>;

/// `Net` for a holder made by TORCH_MODULE(Net), and `shared_ptr<Net>` for a plain module class.
template <typename Model>
using HandleOf = std::conditional_t<Holder<Model>, Model, std::shared_ptr<Model>>;

template <typename Model>
using ModuleOf = std::remove_reference_t<decltype(*std::declval<HandleOf<Model>&>())>;

/// The inverse of `HandleOf`.
template <typename Handle>
struct ModelOf {};
template <Holder Handle>
struct ModelOf<Handle> {
  using type = Handle;
};
template <typename Module>
struct ModelOf<std::shared_ptr<Module>> {
  using type = Module;
};

template <Holder Handle>
std::shared_ptr<torch::nn::Module> module_of(const Handle& holder) {
  return holder.is_empty() ? nullptr : holder.ptr();
}

template <typename Module>
std::shared_ptr<torch::nn::Module> module_of(const std::shared_ptr<Module>& module) {
  return module;
}

}  // namespace detddp::detail
