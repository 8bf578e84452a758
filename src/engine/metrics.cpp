#include <detddp/metrics.h>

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
  sums = std::move(totals);
  samples += other.samples;
  return *this;
}

}  // namespace detddp
