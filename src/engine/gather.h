#pragma once

#include "engine/replica_context.h"

namespace detddp::detail {

/// `Replica::gather`.
at::Tensor gather(Turn& turn, const at::Tensor& value);

}  // namespace detddp::detail
