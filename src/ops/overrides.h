#pragma once

// The one place where detddp registers kernels with LibTorch's dispatcher. None is ever removed,
// since another thread may be inside it.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <functional>
#include <string>
#include <vector>

namespace detddp::detail {

/// It runs at BackendSelect, the last key before a device's kernel: autograd has already done its
/// work, and composite operators have decomposed.
///
/// Returns whether it has done the call. If not, the operator's next override gets the stack, and
/// after the last, LibTorch's kernel. `keys` are those after BackendSelect, and never Meta's.
using Override = std::function<bool(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                    torch::jit::Stack& stack)>;

/// All operators but those for which LibTorch needs BackendSelect itself, such as factories.
std::vector<c10::OperatorHandle> overridable_operators();

/// The latest override of an operator is asked first. Thread-safe.
void add_override(const c10::OperatorHandle& op, Override override);

/// Gives an aten operator its only kernel at another key. That is for composite operators, which
/// never reach BackendSelect. Thread-safe.
void replace_kernel(const std::string& name, c10::DispatchKey key, torch::CppFunction kernel);

/// Gives every operator a kernel at a key that LibTorch leaves free. Thread-safe.
void set_fallback(c10::DispatchKey key, torch::CppFunction kernel);

/// Ends a boxed call: replaces the arguments with `results`.
void return_results(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                    std::vector<c10::IValue> results);

}  // namespace detddp::detail
