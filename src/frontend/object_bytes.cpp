#include "frontend/object_bytes.h"

#include <c10/util/Type.h>
#include <dlfcn.h>
#include <malloc.h>

#include <array>
#include <cstring>
#include <string_view>

namespace detddp::detail {
namespace {

// A replacement in the program itself may put a header before the block, or use no malloc at all.
bool new_returns_blocks_of_malloc() {
  Dl_info found{};
  if (dladdr(dlsym(RTLD_DEFAULT, "_Znwm"), &found) == 0) {
    return false;
  }
  const std::string_view path = found.dli_fname;
  const std::string_view file = path.substr(path.rfind('/') + 1);
  return file.starts_with("libstdc++") || file.find("san.so") != std::string_view::npos ||
         (file.starts_with("lib") && file.find("malloc") != std::string_view::npos);
}

// The start of the block that holds the module, by the type of libstdc++'s control block.
const void* block_of(const ModulePtr& module) {
#ifdef __GLIBCXX__
  std::array<const std::_Sp_counted_base<>*, 2> words{};
  static_assert(sizeof(module) == sizeof(words));
  std::memcpy(static_cast<void*>(words.data()), static_cast<const void*>(&module), sizeof(words));
  const torch::nn::Module& object = *module;
  const auto* control = words[1];
  const std::string owner = control != nullptr ? c10::demangle(typeid(*control).name()) : "";
  const std::string type = c10::demangle(typeid(object).name());
  if (owner.starts_with("std::_Sp_counted_ptr_inplace<" + type + ", std::allocator<")) {
    return control;
  }
  if (owner.starts_with("std::_Sp_counted_ptr<" + type + "*")) {
    return dynamic_cast<const void*>(&object);
  }
#endif
  return nullptr;
}

}  // namespace

std::span<const std::byte> object_bytes(const ModulePtr& module) {
  static const bool can_ask = new_returns_blocks_of_malloc();
  const auto* block = static_cast<const std::byte*>(can_ask ? block_of(module) : nullptr);
  if (block == nullptr) {
    return {};
  }
  const void* most_derived = dynamic_cast<const void*>(module.get());
  return {static_cast<const std::byte*>(most_derived),
          block + malloc_usable_size(const_cast<std::byte*>(block))};
}

std::span<const std::byte> base_class_bytes(const torch::nn::Module& module) {
  // Not sizeof, since a derived class's first members may lie in the base's padding.
  static const std::ptrdiff_t size = [] {
    const struct : torch::nn::Module {
      std::byte first{};
    } derived;
    return &derived.first - reinterpret_cast<const std::byte*>(&derived);
  }();
  return {reinterpret_cast<const std::byte*>(&module), static_cast<std::size_t>(size)};
}

}  // namespace detddp::detail
