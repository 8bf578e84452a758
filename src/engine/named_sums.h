#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>

#include "kernels/tree.h"
#include "support/wire.h"

namespace detddp::detail {

using NamedOperation = at::Tensor (*)(const char* kind, const std::string& name,
                                      const at::Tensor& left, const at::Tensor& right);

/// `left + right`. Throws `Error`, naming the sum, if their shapes or dtypes differ.
at::Tensor add_named(const char* kind, const std::string& name, const at::Tensor& left,
                     const at::Tensor& right);

/// Likewise for `maximum(left, right)`.
at::Tensor maximum_named(const char* kind, const std::string& name, const at::Tensor& left,
                         const at::Tensor& right);

/// Throws `Error`, naming them, unless the rows of both have one shape and dtype.
void check_joinable(const char* kind, const std::string& name, const at::Tensor& left,
                    const at::Tensor& right);
/// The rows of `left`, and then those of `right`.
at::Tensor join_named(const char* kind, const std::string& name, const at::Tensor& left,
                      const at::Tensor& right);

/// Sums over replicas, by the fixed tree, of values whose shapes are not known in advance. Every
/// process gets every partial sum, so they should be small.
class NamedSums {
 public:
  /// `kind` is for messages, as in "the metric".
  NamedSums(const char* kind, std::int64_t first_rank, std::int64_t replicas,
            NamedOperation operation = add_named)
      : kind_(kind), first_rank_(first_rank), replicas_(replicas), operation_(operation) {}

  bool empty() const { return sums_.empty(); }

  /// A name's values come in rank order, and sparse ones coalesced. They are not modified.
  /// Throws `Error` if the shape or dtype is not that of the name's other values.
  void add(const std::string& name, std::int64_t rank, at::Tensor value);
  /// Adds the partial sums of later ranks.
  void merge(NamedSums later);

  void write(WireWriter& writer);
  /// Takes in partial sums as they were written, and adds none.
  void read(WireReader& reader);

  // Once every rank is in, these remove totals. That of an unknown name is undefined.
  at::Tensor take(const std::string& name);
  std::map<std::string, at::Tensor> take_all();

 private:
  PartialSums<at::Tensor>& sums_of(const std::string& name);

  const char* kind_;
  std::int64_t first_rank_;
  std::int64_t replicas_;
  NamedOperation operation_;
  std::map<std::string, PartialSums<at::Tensor>> sums_;
};

}  // namespace detddp::detail
