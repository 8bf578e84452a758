#include "runtime/diagnostics.h"

#include <ATen/CPUGeneratorImpl.h>

#include <iostream>
#include <utility>

#include "runtime/devices.h"

namespace detddp::detail {
namespace {

std::uint64_t global_seed() { return at::detail::getDefaultCPUGenerator().current_seed(); }

bool has_drawn_globally() {
  const at::mt19937_data_pod state =
      at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>()->engine().data();
  return state.next_ != 0;
}

}  // namespace

Diagnostics::Diagnostics(const JobOptions& options, std::vector<c10::Device> devices,
                         std::unique_ptr<Trace> trace)
    : on_notice_(options.on_notice()),
      devices_(std::move(devices)),
      trace_(std::move(trace)),
      global_seed_(global_seed()),
      failed_allocations_(failed_allocations(devices_)),
      drew_before_job_(has_drawn_globally()) {}

void Diagnostics::notify(const std::string& topic, const std::string& message) {
  const std::scoped_lock lock(mutex_);
  if (!reported_.insert(topic).second) {
    return;
  }
  if (on_notice_) {
    on_notice_(message);
  } else {
    std::cerr << "detddp: " + message + "\n";
  }
  if (trace_) {
    trace_->add_notice(message);
  }
}

void Diagnostics::report_hazards() {
  if (global_seed() != global_seed_) {
    global_seed_ = global_seed();
    notify("manual_seed",
           "torch::manual_seed was called while a Job lives, and has no effect on its "
           "random streams; pass the seed to JobOptions");
  }
  if (const std::int64_t failures = failed_allocations(devices_);
      std::exchange(failed_allocations_, failures) < failures) {
    notify(
        "out of memory",
        "a GPU ran out of memory and the run went on; if that was for a workspace, cuDNN has "
        "silently taken another algorithm, with other bits; use more replicas or a smaller batch, "
        "or set CUDNN_CONV_WSCAP_DBG alike for every run, to cap workspaces in MiB");
  }
}

void Diagnostics::report_unused_slice() {
  if (std::exchange(slice_unused_, false)) {
    notify("drop_last",
           "a stock loader's epoch ended before its first batch was used; with several processes, "
           "its drop_last drops every batch, so use Tail::Drop in its place");
  }
}

}  // namespace detddp::detail
