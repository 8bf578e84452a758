#pragma once

#include <detddp/adapters.h>
#include <detddp/error.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <memory>
#include <type_traits>

namespace detddp::detail {

template <typename T>
concept Holder = std::is_base_of_v<torch::detail::ModuleHolderIndicator, T>;

template <typename T>
concept Adapted = std::same_as<T, torch::jit::Module> || std::same_as<T, torch::nn::AnyModule>;

/// A holder is ruled out first: asking whether one can be called instantiates its forward().
template <typename T>
concept ModuleFactory = !Holder<T> && std::invocable<T>;

/// For each kind of model: what the user passes, what the user gets back, and the module in it.
template <typename Model>
struct ModelTraits {
  static_assert(std::is_base_of_v<torch::nn::Module, Model>,
                "DetDDP wraps a module holder, a shared_ptr to a torch::nn::Module, an AnyModule "
                "or a torch::jit::Module");
  using Source = std::shared_ptr<Model>;
  using Handle = Source;
  using Module = Model;
  static Handle module_of(const Source& source) { return source; }
};

template <Holder Model>
struct ModelTraits<Model> {
  using Source = Model;
  using Handle = Model;
  using Module = typename Model::ContainedType;
  static std::shared_ptr<Module> module_of(const Source& source) {
    return source.is_empty() ? nullptr : source.ptr();
  }
};

template <Adapted Model>
struct ModelTraits<Model> {
  using Source = Model;
  using Module =
      std::conditional_t<std::same_as<Model, torch::jit::Module>, ScriptAdapter, AnyAdapter>;
  using Handle = std::shared_ptr<Module>;
  static Handle module_of(const Source& source) { return std::make_shared<Module>(source); }
};

template <typename Model>
using ModuleOf = typename ModelTraits<Model>::Module;

/// The inverse of `ModelTraits::Source`.
template <typename Source>
struct ModelOf {
  static_assert(
      Holder<Source> || Adapted<Source> || std::is_base_of_v<torch::nn::Module, Source>,
      "DetDDP wraps a torch::nn::Module, a holder of one, an AnyModule or a torch::jit::Module");
  using type = Source;
};
template <typename Module>
struct ModelOf<std::shared_ptr<Module>> {
  using type = Module;
};
template <typename Module>
struct ModelOf<std::unique_ptr<Module>> {
  using type = Module;
};

/// What refers to a module without being one.
template <typename T>
concept ModuleHandle =
    Holder<T> || Adapted<T> ||
    (std::copyable<T> && std::derived_from<typename T::element_type, torch::nn::Module>) ||
    requires(const T& ddp) { ddp.module(), ddp.steps(); };

template <ModuleHandle T>
std::shared_ptr<torch::nn::Module> shared_module(const T& handle) {
  if constexpr (requires { handle.module(), handle.steps(); }) {
    return shared_module(handle.module());
  } else {
    auto module = ModelTraits<typename ModelOf<T>::type>::module_of(handle);
    if (!module) {
      throw Error("the module is an empty holder or a null pointer; construct it first");
    }
    return module;
  }
}

}  // namespace detddp::detail
