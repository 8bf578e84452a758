#pragma once

namespace detddp::detail {

/// Once: gives a GPU deterministic forms of the common operators whose own kernels add with
/// atomics. They are cross-entropy on more than two dimensions, and the backward passes of
/// interpolation and of adaptive average pooling. Outside deterministic mode, LibTorch's kernels
/// run.
void install_decompositions();

}  // namespace detddp::detail
