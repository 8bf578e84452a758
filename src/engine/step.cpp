#include "engine/step.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace detddp::detail {
namespace {

std::vector<Worker> assign_workers(const std::vector<Range>& ranks_by_device, Range with_samples,
                                   std::int64_t copies_per_device) {
  std::vector<Worker> workers;
  for (std::size_t device = 0; device < ranks_by_device.size(); ++device) {
    const Range all = ranks_by_device[device];
    const Range ranks{all.begin, std::clamp(with_samples.end, all.begin, all.end)};
    const std::int64_t count =
        std::max<std::int64_t>(device == 0 ? 1 : 0, std::min(copies_per_device, ranks.size()));
    for (std::int64_t copy = 0; copy < count; ++copy) {
      workers.push_back(
          {workers.size(), ranks.part(copy, count), device, static_cast<std::size_t>(copy)});
    }
  }
  return workers;
}

}  // namespace

Step::Step(ReplicatedModule& module, const StepOptions& options, std::optional<Trial> trial)
    : module_(&module),
      options_(options),
      trial_(trial),
      workers_(assign_workers(module.runtime().dist().ranks_by_device(), options.ranks,
                              module.copies_per_device())) {
  Runtime& runtime = module.runtime();
  reports_.reserve(workers_.size());
  for (const Worker& worker : workers_) {
    reports_.emplace_back(worker.ranks.begin, runtime.options().replicas());
  }
  if (module.has_collectives() && !trial_) {
    group_.emplace(runtime.dist(), options.ranks, runtime.workers().concurrency(),
                   runtime.options().timeout());
  }
  add(module);
}

Step::~Step() {
  for (const auto& module : modules_) {
    std::ranges::for_each(reducers_of(*module), &Reducer::clear);
    module->end_step();
  }
}

void Step::add(ReplicatedModule& module) {
  const std::scoped_lock lock(modules_mutex_);
  if (std::ranges::any_of(modules_, [&](const auto& added) { return added.get() == &module; })) {
    return;
  }
  auto end_on_failure = c10::make_scope_exit([&] { module.end_step(); });
  module.begin_step(options_.eval_mode);
  c10::SmallVector<Range, 8> ranks;
  std::ranges::transform(workers_, std::back_inserter(ranks), &Worker::ranks);
  if (options_.gradients && !trial_) {
    module.gradient_sync().start(ranks);
  }
  if (options_.buffers && !trial_) {
    module.buffer_sync().start(ranks);
  }
  modules_.push_back(module.shared_from_this());
  end_on_failure.release();
}

c10::SmallVector<Reducer*, 2> Step::reducers_of(ReplicatedModule& module) const {
  c10::SmallVector<Reducer*, 2> reducers;
  if (options_.gradients && !trial_) {
    reducers.push_back(&module.gradient_sync().reducer());
  }
  if (options_.buffers && !trial_) {
    reducers.push_back(&module.buffer_sync().reducer());
  }
  return reducers;
}

}  // namespace detddp::detail
