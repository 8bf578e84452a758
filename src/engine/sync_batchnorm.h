#pragma once

namespace detddp::detail {

/// Hooks `batch_norm`, once, so that it takes its statistics over all replicas when it runs in a
/// replica of a job with `BatchNormPolicy::Sync`. Elsewhere it is LibTorch's.
void install_sync_batchnorm();

}  // namespace detddp::detail
