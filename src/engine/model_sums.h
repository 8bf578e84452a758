#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/named_sums.h"
#include "engine/reducer.h"
#include "engine/replica_buffers.h"
#include "engine/replicated_module.h"

namespace detddp::detail {

using Totals = std::map<std::string, at::Tensor>;

/// The key of a metric's total is this and its name.
inline constexpr std::string_view kMetricKeyStart = "the metric ";

/// What one pass sums for one model. Dense gradients and running statistics go into buckets.
/// Sparse gradients, and rank 0's other buffers, go into the pass's tally.
class ModelSums {
 public:
  ModelSums(ReplicatedModule& model, bool gradients, bool buffers, std::span<const Range> workers);

  ReplicatedModule& model() const { return *model_; }
  Reducer& reducer() { return reducer_; }
  /// Equal in two processes if their buckets are.
  std::string fingerprint() const;

  void add_gradient(std::size_t worker, std::int64_t rank, std::size_t parameter,
                    at::Tensor gradient, NamedSums& tally);
  void close_gradient(std::size_t worker, std::size_t parameter);
  void add_buffers(std::size_t worker, std::int64_t rank, std::int64_t samples,
                   const ReplicaBuffers& own, NamedSums& tally);

  // Once the sums are complete:

  /// By parameter, in its `sum_type`. Undefined where no replica had one.
  Tensors take_gradients(Totals& totals);
  void write_buffers(const Totals& totals);

 private:
  std::vector<TensorSpec> choose_summands(bool gradients, bool buffers);
  std::string key(const char* kind, const NamedTensor& tensor) const;

  std::shared_ptr<ReplicatedModule> model_;
  /// By parameter.
  std::vector<std::optional<std::size_t>> gradient_summand_;
  /// The averaged layers, whose tensors follow the gradients'.
  std::span<const RunningStatistics> averaged_;
  std::size_t first_averaged_ = 0;
  Reducer reducer_;
};

}  // namespace detddp::detail
