#pragma once

// Dropout inside a GPU's fused attention and recurrent kernels, which take no generator.

#include <ATen/core/dispatch/Dispatcher.h>
#include <detddp/generator.h>

namespace detddp::detail {

/// Calls the operator with the GPU's global generator seeded by one draw from `stream`, and then
/// puts that generator back. Returns false, and does nothing, inside another such call.
bool call_with_gpu_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             torch::jit::Stack& stack, Generator& stream);

/// cuDNN keeps one dropout state for each GPU. Inside a scope, these hooks run a recurrent module
/// one layer at a time, with ordinary dropout in between.
void hook_recurrent_layers(c10::DispatchKey key);

}  // namespace detddp::detail
