#pragma once

// The two ways to get a module like the wrapped one: the user's factory, and clone().

#include <functional>
#include <optional>
#include <string>

#include "frontend/module_parts.h"

namespace detddp::detail {

using Factory = std::function<ModulePtr()>;

/// Throws `Error` unless the factory builds a new module with the original's parts.
ModuleParts build_like(const ModuleParts& original, const Factory& factory);

/// A faithful clone, or else nothing, and why not in `obstacle`.
std::optional<ModuleParts> clone_of(const ModuleParts& original, std::string& obstacle);

}  // namespace detddp::detail
