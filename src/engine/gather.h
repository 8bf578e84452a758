#pragma once

#include "engine/replica_context.h"

namespace detddp::detail {

/// `Replica::gather`.
at::Tensor gather(ReplicaContext& context, const at::Tensor& value);

}  // namespace detddp::detail
