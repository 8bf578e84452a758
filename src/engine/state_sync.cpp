#include "engine/state_sync.h"

#include <ATen/ATen.h>

#include "support/dense.h"
#include "support/error.h"
#include "support/hash.h"

namespace detddp::detail {
namespace {

at::Tensor widened(const at::Tensor& tensor) {
  const at::ScalarType whole = tensor.is_floating_point() ? at::kDouble : at::kLong;
  return tensor.detach().to(tensor.is_complex() ? at::kComplexDouble : whole,
                            /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

// Short enough for the sum over all replicas.
std::int64_t short_hash(const at::Tensor& tensor) {
  const at::Tensor dense = row_major(tensor);
  return static_cast<std::int64_t>(XXH3_64bits(dense.const_data_ptr(), dense.nbytes()) >> 24U);
}

}  // namespace

std::string StateSync::name_in_report(const NamedTensor& original) const {
  return '"' + original.name + "\" of model \"" + module_name_ + '"';
}

void StateSync::add(const NamedTensor& original, const at::Tensor& initial, const at::Tensor& value,
                    const ShardShare& shard, bool is_expected, StepReport& report) const {
  const std::string name = name_in_report(original);
  const std::optional<Combine> given = rules_.of(original);
  const Combine rule = given.value_or(Combine::First);
  if (!value.is_cpu()) {
    report.changed_state.insert(name + WireWriter().form(value).bytes());
  }
  if (rule == Combine::First) {
    if (shard.rank == 0) {
      // On a GPU the next replica gets other memory in any case.
      report.state_sums.add(name, 0,
                            value.is_cpu() ? value.detach().clone() : value.variable_data());
    }
    if (!given && !is_expected && (value.is_cpu() || shard.may_wait)) {
      // The number of replicas that changed it, and the sum of their hashes.
      report.state_hashes.add(name, shard.rank, at::tensor({std::int64_t{1}, short_hash(value)}));
    }
    return;
  }

  const bool is_extreme = rule == Combine::Min || rule == Combine::Max;
  if (value.dtype() != initial.dtype() || (!is_extreme && value.sizes() != initial.sizes())) {
    fail("it changed ", name, " from ", initial.scalar_type(), " ", initial.sizes(), " to ",
         value.scalar_type(), " ", value.sizes(), "; register it so, or use Combine::First");
  }
  if (is_extreme) {
    report.state_maxima.add(name, shard.rank,
                            rule == Combine::Min ? -widened(value) : widened(value));
    return;
  }
  // An element that stays infinite has not changed.
  const at::Tensor change = (widened(value) - widened(initial)).masked_fill_(value == initial, 0);
  const double weight = static_cast<double>(shard.samples) / static_cast<double>(shard.all_samples);
  report.state_sums.add(name, shard.rank,
                        rule == Combine::Sum  ? change
                        : change.is_complex() ? change * weight
                                              : change.to(at::kDouble) * weight);
}

at::Tensor StateSync::take(const NamedTensor& original, StepReport& total) const {
  const std::string name = name_in_report(original);
  const Combine rule = rules_.of(original).value_or(Combine::First);
  const bool is_extreme = rule == Combine::Min || rule == Combine::Max;
  at::Tensor value = (is_extreme ? total.state_maxima : total.state_sums).take(name);
  if (const at::Tensor hashes = total.state_hashes.take(name); hashes.defined()) {
    const auto* sums = hashes.const_data_ptr<std::int64_t>();
    if (!value.defined() || sums[1] != sums[0] * short_hash(value)) {
      report_lost_changes(original);
    }
  }
  if (!value.defined() || rule == Combine::First) {
    return value;
  }
  const at::Tensor& old = original.tensor;
  if (!is_extreme) {
    value = widened(old) + value.to(old.device());
  }
  if (value.is_floating_point() && !old.is_floating_point()) {
    value = value.round();
  }
  return (rule == Combine::Min ? -value : value).to(old.scalar_type());
}

void StateSync::report_lost_changes(const NamedTensor& original) const {
  const std::string last_name = original.name.substr(original.name.rfind('.') + 1);
  diagnostics_->notify(concat("lost changes of ", module_name_, " ", last_name),
                       concat("DetDDP: the replicas changed ", name_in_report(original),
                              " differently, and only rank 0's value is kept; choose a rule with "
                              "DetDDPOptions().combine(\"",
                              last_name, "\", Combine::Sum), or Mean, Min, Max or First"));
}

}  // namespace detddp::detail
