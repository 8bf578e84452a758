#include "optim/fused_step.h"

#include <c10/util/flat_hash_map.h>
#include <detddp/range.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <atomic>

#include "device/foreach.h"
#include "optim/update_plan.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

// Large enough that taking one costs nothing, and that a second thread repays its waking.
constexpr std::int64_t kChunk = 1 << 15;

struct Chunk {
  const Update* update;
  Range elements;
};

template <typename T>
UpdateArrays<T> arrays_of(const Update& update, Range elements) {
  const auto start = [&](const at::Tensor& tensor) {
    return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) + elements.begin : nullptr;
  };
  return {start(update.weight),   start(update.gradient), start(update.state[0]),
          start(update.state[1]), start(update.state[2]), elements.size()};
}

// Half precision is computed in float32, and rounded once.
template <typename Half>
void apply_widened(const UpdateRule& rule, const UpdateArrays<Half>& narrow) {
  thread_local std::vector<float> scratch(5 * kChunk);
  float* next = scratch.data();
  const auto widen = [&](const Half* values) {
    return values != nullptr ? std::exchange(next, std::copy_n(values, narrow.count, next))
                             : nullptr;
  };
  const UpdateArrays<float> wide{widen(narrow.weight),         widen(narrow.gradient),
                                 widen(narrow.first),          widen(narrow.second),
                                 widen(narrow.largest_second), narrow.count};
  apply_update(rule, wide);
  for (const auto& [from, to] : {std::pair(wide.weight, narrow.weight),
                                 {wide.first, narrow.first},
                                 {wide.second, narrow.second},
                                 {wide.largest_second, narrow.largest_second}}) {
    std::copy_n(from, from != nullptr ? narrow.count : 0, to);
  }
}

void apply_chunk(const Chunk& chunk) {
  const Update& update = *chunk.update;
  switch (update.weight.scalar_type()) {
    case at::kFloat:
      return apply_update(update.rule, arrays_of<float>(update, chunk.elements));
    case at::kDouble:
      return apply_update(update.rule, arrays_of<double>(update, chunk.elements));
    case at::kHalf:
      return apply_widened(update.rule, arrays_of<at::Half>(update, chunk.elements));
    default:
      return apply_widened(update.rule, arrays_of<at::BFloat16>(update, chunk.elements));
  }
}

template <typename Scalar>
void launch_updates_of(std::span<const Update> updates, c10::Device device) {
  std::vector<SgdTask<Scalar>> sgd;
  std::vector<AdamTask<Scalar>> adam;
  for (const Update& update : updates) {
    if (update.weight.device() != device ||
        update.weight.scalar_type() != c10::CppTypeToScalarType<Scalar>::value) {
      continue;
    }
    const auto arrays = arrays_of<Scalar>(update, {0, update.weight.numel()});
    if (const auto* rule = std::get_if<SgdRule>(&update.rule)) {
      sgd.push_back(SgdTask<Scalar>::of(*rule, arrays));
    } else {
      adam.push_back(AdamTask<Scalar>::of(std::get<AdamRule>(update.rule), arrays));
    }
  }
  run_tasks(device, sgd);
  run_tasks(device, adam);
}

void launch_updates(std::span<const Update> updates) {
  c10::SmallVector<c10::Device, 1> devices;
  for (const Update& update : updates) {
    if (std::ranges::find(devices, update.weight.device()) == devices.end()) {
      const c10::Device device = devices.emplace_back(update.weight.device());
      launch_updates_of<float>(updates, device);
      launch_updates_of<double>(updates, device);
      launch_updates_of<at::Half>(updates, device);
      launch_updates_of<at::BFloat16>(updates, device);
    }
  }
}

void refuse_repeats(const torch::optim::Optimizer& optimizer) {
  ska::flat_hash_set<const void*> seen;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      if (!seen.insert(weight.unsafeGetTensorImpl()).second) {
        fail(
            "DetDDP::step: the optimizer lists a tied weight twice, and its own step() would move ",
            "it twice; build it from ddp.parameters()");
      }
    }
  }
}

// Two parameters may be views of one memory, and must then be stepped in turn.
bool weights_overlap(std::span<const Update> updates) {
  std::vector<std::span<const std::byte>> memories;
  std::ranges::transform(updates, std::back_inserter(memories),
                         [](const Update& update) { return memory_of(update.weight); });
  return any_overlap(std::move(memories));
}

void step_on_cpu(WorkerPool& workers, std::span<const Update> updates) {
  std::vector<Chunk> chunks;
  std::int64_t elements = 0;
  for (const Update& update : updates) {
    const std::int64_t count = update.weight.numel();
    for (std::int64_t start = 0; start < count; start += kChunk) {
      chunks.push_back({&update, {start, std::min(start + kChunk, count)}});
    }
    elements += count;
  }

  const std::int64_t threads = std::min(workers.concurrency(), elements / (2 * kChunk));
  if (threads < 2 || weights_overlap(updates)) {
    std::ranges::for_each(chunks, apply_chunk);
    return;
  }
  std::atomic<std::size_t> next = 0;
  workers.run(threads, [&](std::int64_t /*thread*/) {
    for (std::size_t index = next++; index < chunks.size(); index = next++) {
      apply_chunk(chunks[index]);
    }
  });
}

void step_on_gpus(std::span<const Update> updates) {
  if (weights_overlap(updates)) {
    std::ranges::for_each(updates, [](const Update& update) { launch_updates({&update, 1}); });
  } else {
    launch_updates(updates);
  }
}

}  // namespace

void fused_step(WorkerPool& workers, torch::optim::Optimizer& optimizer) {
  const at::NoGradGuard no_grad;
  auto updates = plan_updates(optimizer);
  if (!updates) {
    refuse_repeats(optimizer);
    optimizer.step();
    return;
  }
  for (const Update& update : *updates) {
    // So that autograd refuses a graph that saved the old values.
    torch::autograd::impl::bump_version(update.weight);
  }
  const auto on_gpus =
      std::stable_partition(updates->begin(), updates->end(),
                            [](const Update& update) { return update.weight.is_cpu(); });
  step_on_cpu(workers, {updates->begin(), on_gpus});
  step_on_gpus({on_gpus, updates->end()});
}

}  // namespace detddp::detail
