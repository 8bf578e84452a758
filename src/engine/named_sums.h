#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>

#include "kernels/tree.h"
#include "support/wire.h"

namespace detddp::detail {

/// `left + right`. Throws `Error`, naming the sum, if their shapes or dtypes differ.
at::Tensor add_named(const std::string& name, const at::Tensor& left, const at::Tensor& right);

/// Named sums over replicas, by the same tree, of values that have no shape known in advance:
/// losses, metrics and sparse gradients. Each process gets every partial sum, so they should be
/// small.
class NamedSums {
 public:
  NamedSums(std::int64_t first_rank, std::int64_t replicas)
      : first_rank_(first_rank), replicas_(replicas) {}

  /// A name's values come in rank order, and sparse ones coalesced. They are not modified.
  /// Throws `Error` if the shape or dtype is not that of the name's other values.
  void add(const std::string& name, std::int64_t rank, at::Tensor value);

  // These two take in the partial sums of later ranks.
  void absorb(NamedSums&& later);
  void absorb(WireReader& later);

  void write(WireWriter& writer);

  /// The totals, once every rank is in.
  std::map<std::string, at::Tensor> finish() &&;

 private:
  std::int64_t first_rank_;
  std::int64_t replicas_;
  std::map<std::string, PartialSums<at::Tensor>> sums_;
};

}  // namespace detddp::detail
