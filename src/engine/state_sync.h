#pragma once

#include <cstdint>
#include <string>

#include "engine/combine_rules.h"
#include "engine/step_report.h"
#include "runtime/diagnostics.h"

namespace detddp::detail {

/// A replica's part in a step.
struct ShardShare {
  std::int64_t rank;
  std::int64_t samples;
  /// The global batch's.
  std::int64_t all_samples;
  /// Whether the host may wait for a GPU, to learn if the replicas agree.
  bool may_wait;
};

/// Combines the tensors that replicas have changed, each by its rule, through the step's report.
class StateSync {
 public:
  StateSync(std::string module_name, CombineRules rules, Diagnostics& diagnostics)
      : module_name_(std::move(module_name)),
        rules_(std::move(rules)),
        diagnostics_(&diagnostics) {}

  const CombineRules& rules() const { return rules_; }

  /// A replica has changed its copy of `original` from `initial` to `value`. With `is_expected`,
  /// it is no news that the replicas differ.
  void add(const NamedTensor& original, const at::Tensor& initial, const at::Tensor& value,
           const ShardShare& shard, bool is_expected, StepReport& report) const;
  /// The tensor's new value. Undefined if it keeps the old one.
  at::Tensor take(const NamedTensor& original, StepReport& total) const;

 private:
  std::string name_in_report(const NamedTensor& original) const;
  void report_lost_changes(const NamedTensor& original) const;

  std::string module_name_;
  CombineRules rules_;
  Diagnostics* diagnostics_;
};

}  // namespace detddp::detail
