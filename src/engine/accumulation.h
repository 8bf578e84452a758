#pragma once

#include <detddp/metrics.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "engine/replicated_module.h"

namespace detddp::detail {

/// The gradients of a total loss over one or more calls, on their way into the masters' `.grad`.
class Accumulation {
 public:
  /// `gradients` are by parameter, and have memory of their own.
  void add(ReplicatedModule& model, Tensors gradients, double scale);

  /// Adds the gradients, times `scale` and through the parameters' hooks, to `.grad`.
  void write(double scale) &&;

  double loss = 0;
  double count = 0;
  Metrics metrics;

 private:
  std::vector<std::pair<std::shared_ptr<ReplicatedModule>, Tensors>> models_;
};

}  // namespace detddp::detail
