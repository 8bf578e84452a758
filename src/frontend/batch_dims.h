#pragma once

#include <c10/util/FunctionRef.h>
#include <detddp/ddp_base.h>

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "runtime/diagnostics.h"

namespace detddp::detail {

inline constexpr const char* kForward = "DetDDP::forward";

/// One for each tensor: where it has the batch, or `DetDDPOptions::kWhole`.
using Dims = std::vector<std::int64_t>;

/// Where the arguments and results of `DetDDP::forward` have the batch.
class BatchDims {
 public:
  /// Throws `Error` if one is out of range.
  explicit BatchDims(const DetDDPOptions& options);

  bool global_view() const { return options_.global_view(); }

  /// Throws `Error` unless the inputs have one number of rows, which is not 0. Returns that too.
  std::pair<Dims, std::int64_t> of_inputs(const Tensors& inputs) const;

  /// `outputs` are those of a shard of `rows`. Unless they were declared or are plain to see,
  /// `doubled` is called once, for those of twice that shard. It returns nothing if that fails.
  Dims of_outputs(const Tensors& outputs, std::int64_t rows,
                  c10::function_ref<std::optional<Tensors>()> doubled, Diagnostics& diagnostics);

 private:
  void check_entries(const std::string& result, const at::Tensor& twice, std::int64_t dim,
                     Diagnostics& diagnostics) const;
  Dims infer(const Tensors& outputs, std::int64_t rows, const std::optional<Tensors>& doubled,
             Diagnostics& diagnostics) const;

  DetDDPOptions options_;
  /// By each output's number of dimensions.
  std::map<Dims, Dims> inferred_;
};

}  // namespace detddp::detail
