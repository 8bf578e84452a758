#pragma once

// The dispatcher hooks that send LibTorch's random calls to the thread's scope.

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <string>

namespace detddp::detail {

/// Whether the operator gets a hook.
bool is_routed(const c10::OperatorHandle& op);

/// Registers the hooks, once. Outside a scope they hand every call on unchanged.
void install_routing();

/// Is given the name of an operator that is about to draw from LibTorch's global generator.
using GlobalDrawWatcher = std::function<void(const std::string& op)>;

/// Replaces the watcher. An empty one ends the watch.
void watch_global_draws(GlobalDrawWatcher watcher);

}  // namespace detddp::detail
