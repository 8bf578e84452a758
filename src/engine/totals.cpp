#include "engine/totals.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "device/streams.h"
#include "ops/lazy_scalar.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

// On the streams that compute the values, whichever are current by then.
template <typename Read>
auto read_later(std::span<const c10::Device> devices, Read read) {
  std::vector<c10::Stream> streams;
  for (const c10::Device& device : devices) {
    if (!device.is_cpu()) {
      streams.push_back(current_stream(device));
    }
  }
  return Lazy<decltype(read())>::from([streams, read = std::move(read)] {
    const c10::MultiStreamGuard guard(streams);
    return read();
  });
}

bool is_on_host(const Metrics& metrics) {
  return std::ranges::all_of(metrics.outputs, &at::Tensor::is_cpu) &&
         std::ranges::all_of(metrics.sums, [](const auto& entry) { return entry.second.is_cpu(); });
}

Metrics on_host(Metrics metrics) {
  for (auto& [name, total] : metrics.sums) {
    total = total.cpu();
  }
  for (at::Tensor& output : metrics.outputs) {
    output = output.cpu();
  }
  return metrics;
}

}  // namespace

Totals Totals::take(StepReport& report, const char* what, std::int64_t samples,
                    std::span<const c10::Device> devices) {
  Totals totals;
  if (!report.loss.empty()) {
    const at::Tensor loss = report.loss.take(StepReport::kTotal);
    const auto read = [loss] { return loss.item<double>(); };
    totals.loss = loss.is_cpu() ? Lazy(read()) : read_later(devices, read);
    totals.count = report.loss.take(StepReport::kCount).item<double>();
  }
  Metrics metrics{samples, report.metrics.take_all()};
  while (!report.outputs.empty()) {
    metrics.outputs.push_back(report.outputs.take(concat(metrics.outputs.size())));
    if (metrics.outputs.back().size(0) != samples) {
      fail(what, ": the callbacks returned different numbers of outputs; return as many from each");
    }
  }
  totals.metrics = is_on_host(metrics)
                       ? Lazy(std::move(metrics))
                       : read_later(devices, [metrics] { return on_host(metrics); });
  return totals;
}

Totals& Totals::operator+=(const Totals& other) {
  metrics += other.metrics;
  loss += other.loss;
  count += other.count;
  return *this;
}

at::Tensor Totals::mean_loss() const {
  const auto mean = [total = loss, items = count] { return items > 0 ? total.get() / items : 0; };
  return lazy_scalar(loss.is_immediate() ? Lazy(mean()) : Lazy<double>::from(mean));
}

}  // namespace detddp::detail
