#pragma once

// The two ways to get a module like the wrapped one: the user's factory, and clone().

#include <functional>
#include <optional>
#include <string>
#include <unordered_set>

#include "frontend/module_parts.h"

namespace detddp::detail {

using Factory = std::function<ModulePtr()>;

/// Throws `Error` unless the factory builds a new module with the original's parts.
ModuleParts build_like(const ModuleParts& original, const Factory& factory);

/// Adds the addresses of the copy's modules and tensors to those of `earlier` copies. Throws
/// `Error` if one is there already.
void refuse_reuse(const ModuleParts& copy, std::unordered_set<const void*>& earlier);

/// A faithful clone, or else nothing, and why not in `obstacle`.
std::optional<ModuleParts> clone_of(const ModuleParts& original, std::string& obstacle);

}  // namespace detddp::detail
