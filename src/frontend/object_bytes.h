#pragma once

// C++ cannot list a class's members. But the allocator knows how large a module is, which is enough
// to see that a member has changed, and to find those that hold a given tensor.

#include <cstddef>
#include <span>

#include "frontend/module_parts.h"

namespace detddp::detail {

/// The whole object of the module's most derived class, and perhaps some unused bytes after it.
/// Empty unless it came from `std::make_shared`, or from `new` as in a module holder, and the
/// program has not replaced `operator new`.
std::span<const std::byte> object_bytes(const ModulePtr& module);

/// Those of its `torch::nn::Module` part.
std::span<const std::byte> base_class_bytes(const torch::nn::Module& module);

}  // namespace detddp::detail
