#include "runtime/worker_pool.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "device/streams.h"
#include "runtime/thread_modes.h"

namespace detddp::detail {

WorkerPool::WorkerPool(std::int64_t concurrency, std::int64_t intra_op_threads,
                       std::vector<c10::Device> devices)
    : concurrency_(concurrency),
      intra_op_threads_(intra_op_threads),
      devices_(std::move(devices)) {}

void WorkerPool::run(std::int64_t count, ThreadPool::Task task) {
  running_ = true;
  const auto done = c10::make_scope_exit([&] { running_ = false; });
  std::optional<ThreadModes> modes;
  if (count > 1) {
    modes.emplace(intra_op_threads_);
  }
  std::vector<c10::Stream> streams;
  if (!devices_.front().is_cpu()) {
    std::ranges::transform(devices_, std::back_inserter(streams), current_stream);
  }
  threads_.run(count, [&](std::int64_t index) {
    if (index > 0 && modes) {
      const ThreadModes::Guard callers_modes(*modes);
      // A new thread is on GPU 0, and would open a context there.
      const c10::DeviceGuard on_own_device(devices_.front());
      const c10::MultiStreamGuard on_callers_streams(streams);
      task(index);
    } else {
      const KeptModes kept(intra_op_threads_);
      task(index);
    }
  });
}

}  // namespace detddp::detail
