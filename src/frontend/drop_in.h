#pragma once

#include <detddp/ddp_base.h>

#include "engine/replicated_module.h"
#include "frontend/batch_dims.h"

namespace detddp::detail {

/// Runs `forward` on each replica's rows of `inputs`, and joins the results under one autograd
/// node, whose backward is a second step over the replicas.
Tensors drop_in_forward(ReplicatedModule& model, bool is_training, BatchDims& dims,
                        const Tensors& inputs, const ForwardShard& forward);

}  // namespace detddp::detail
