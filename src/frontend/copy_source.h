#pragma once

// The two ways to get a module like the master: the user's factory, and clone().

#include <functional>
#include <optional>
#include <string>

#include "engine/parameter_set.h"

namespace detddp::detail {

using Factory = std::function<ModulePtr()>;

/// Throws `Error` unless the factory builds a new module with the master's parts.
ModuleParts build_like(const Master& master, const Factory& factory);

/// A faithful clone, or else nothing, and why not in `obstacle`.
std::optional<ModuleParts> clone_of(const Master& master, std::string& obstacle);

}  // namespace detddp::detail
