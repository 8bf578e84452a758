#pragma once

#include <detddp/detail/module_traits.h>
#include <torch/arg.h>

#include <concepts>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace detddp {

struct LoadOptions {
  using NameMap = std::map<std::string, std::string>;

  /// Refuses a file that lacks a tensor of the module's, or has one that the module lacks. A
  /// checkpoint may always hold more.
  TORCH_ARG(bool, strict) = true;
  /// Takes only the tensors behind "name.", which is how a checkpoint stores a named part.
  TORCH_ARG(std::string, name);
  /// From the file's names to the module's. A key is a whole name, or a submodule's, and the
  /// longest applies. The key "" is the root, so `{"bert", ""}` removes a prefix and `{"", "body"}`
  /// adds one.
  TORCH_ARG(NameMap, name_map);
  /// Applied after that, for any other change of names.
  TORCH_ARG(std::function<std::string(const std::string&)>, rename);
  /// Tensors or submodules of the module that keep their values, such as a new head. They count as
  /// neither missing nor unused.
  TORCH_ARG(std::vector<std::string>, skip);
};

struct LoadResult {
  /// The module's parameters and buffers that got no value.
  std::vector<std::string> missing;
  /// The file's tensors that went nowhere, by their names there.
  std::vector<std::string> unused;
};

namespace detail {
LoadResult load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                        const LoadOptions& options);
}

/// Loads the weights and buffers of a safetensors file, a checkpoint, the index of a sharded model,
/// or a folder with one of those. It needs no `Job`; with several processes, each reads the files.
///
/// Values are converted to the module's dtypes. A tied weight needs only one of its names. Throws
/// `Error`, and changes nothing, if a file is damaged, a shape differs, or `strict` is not met.
inline LoadResult load_weights(torch::nn::Module& module, const std::filesystem::path& file,
                               const std::string& name = "") {
  return detail::load_weights(module, file, LoadOptions().name(name));
}

/// The same for a module in any form that `DetDDP` takes, or a `DetDDP`, and with options.
template <detail::ModuleHandle Model>
LoadResult load_weights(const Model& model, const std::filesystem::path& file,
                        const std::string& name = "") {
  return load_weights(*detail::shared_module(model), file, name);
}
template <typename Model, std::same_as<LoadOptions> Options>
LoadResult load_weights(Model&& model, const std::filesystem::path& file, const Options& options) {
  if constexpr (detail::ModuleHandle<std::remove_cvref_t<Model>>) {
    return detail::load_weights(*detail::shared_module(model), file, options);
  } else {
    return detail::load_weights(model, file, options);
  }
}

}  // namespace detddp
