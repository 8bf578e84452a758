#pragma once

#include "replica/turn.h"

namespace detddp::detail {

/// `Replica::gather`.
at::Tensor gather(Turn& turn, const at::Tensor& value);

}  // namespace detddp::detail
