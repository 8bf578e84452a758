#include <ATen/ops/cat.h>
#include <detddp/metrics.h>

#include <utility>

#include "engine/named_sums.h"
#include "support/error.h"

namespace detddp {

const at::Tensor& Metrics::sum(const std::string& name) const {
  const auto found = sums.find(name);
  if (found == sums.end()) {
    std::string known;
    for (const auto& entry : sums) {
      known += " \"" + entry.first + "\"";
    }
    detail::fail("Metrics: no replica recorded \"", name, "\"; they recorded",
                 known.empty() ? " nothing" : known);
  }
  return found->second;
}

double Metrics::mean(const std::string& name) const {
  const at::Tensor& total = sum(name);
  if (total.numel() != 1) {
    detail::fail("Metrics::mean: \"", name, "\" has shape ", total.sizes(),
                 "; record a scalar, or divide sum(name) by samples");
  }
  return total.item<double>() / static_cast<double>(samples);
}

Metrics& Metrics::operator+=(const Metrics& other) {
  auto totals = sums;
  for (const auto& [name, value] : other.sums) {
    if (const auto [entry, added] = totals.emplace(name, value); !added) {
      entry->second = detail::add_named("the metric", name, entry->second, value);
    }
  }
  std::vector<at::Tensor> joined = outputs;
  joined.resize(std::max(outputs.size(), other.outputs.size()));
  for (std::size_t index = 0; index < other.outputs.size(); ++index) {
    joined[index] = joined[index].defined()
                        ? detail::join_named("the output", std::to_string(index), joined[index],
                                             other.outputs[index])
                        : other.outputs[index];
  }
  sums = std::move(totals);
  outputs = std::move(joined);
  samples += other.samples;
  return *this;
}

void detail::MetricsSum::add(Metrics batch) {
  parts_.resize(std::max(parts_.size(), batch.outputs.size()));
  for (std::size_t index = 0; at::Tensor& output : std::exchange(batch.outputs, {})) {
    if (!parts_[index].empty()) {
      check_joinable("the output", std::to_string(index), parts_[index].front(), output);
    }
    parts_[index++].push_back(std::move(output));
  }
  totals_ += batch;
}

Metrics detail::MetricsSum::take() {
  for (const std::vector<at::Tensor>& parts : std::exchange(parts_, {})) {
    totals_.outputs.push_back(at::cat(parts));
  }
  return std::exchange(totals_, {});
}

}  // namespace detddp
