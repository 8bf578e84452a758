#pragma once

#include <detddp/batch.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/replica_group.h"
#include "engine/replicated_module.h"
#include "engine/step_report.h"

namespace detddp::detail {

struct StepOptions {
  /// Names the call to the user, and to the other processes, which must be making the same one.
  const char* what = "";
  /// The batch, as far as all processes know it alike.
  BatchShape shape;
  /// This process's ranks that have samples, and how many they have together.
  Range ranks;
  std::int64_t samples = 0;

  /// Set if the replicas return a loss. They differentiate its sum over items, divided by this.
  std::optional<double> loss_divisor;
  /// Whether the items are the samples, whose number is known beforehand.
  bool by_samples = false;
  /// Set if this is the backward pass of an earlier step, to the module's position then.
  std::optional<StreamPosition> resumes;

  /// Whether the replicas draw from the training stream.
  bool training = false;
  bool eval_mode = false;
  /// Whether the callback can reach other wrapped modules.
  bool may_use_others = true;
  /// What is summed.
  bool gradients = false;
  bool buffers = false;

  std::int64_t shard_size(std::int64_t rank) const {
    return Range{0, samples}.part(rank - ranks.begin, ranks.size()).size();
  }
};

/// A thread's work in one step: a contiguous range of replicas, which it runs one after another.
struct Worker {
  std::size_t index;
  Range ranks;
  /// Its device among the process's, and its module copy among that device's.
  std::size_t device;
  std::size_t copy;
};

/// What the workers share while a step runs.
class Step {
 public:
  /// A trial runs one replica by itself, and sums nothing.
  struct Trial {
    /// It computes with this wrapped module itself, if any.
    const ReplicatedModule* on_original = nullptr;
  };

  Step(ReplicatedModule& module, const StepOptions& options, std::optional<Trial> trial = {});
  ~Step();
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  /// The one that was called.
  ReplicatedModule& module() const { return *module_; }
  const StepOptions& options() const { return options_; }
  const std::optional<Trial>& trial() const { return trial_; }
  /// Those that have been added.
  const std::vector<std::shared_ptr<ReplicatedModule>>& modules() const { return modules_; }
  /// In rank order. A process without samples has one, without ranks.
  const std::vector<Worker>& workers() const { return workers_; }
  /// By worker.
  std::vector<StepReport>& reports() { return reports_; }
  /// Null unless the replicas make collectives.
  ReplicaGroup* group() { return group_ ? &*group_ : nullptr; }
  /// Held by a replica while it uses a module that has no copies.
  std::mutex& original_module_mutex() { return original_module_mutex_; }

  /// Makes a module part of the step, unless it already is, and starts its reducers. Thread-safe.
  void add(ReplicatedModule& module);
  /// Those of the module's reducers that this step uses.
  c10::SmallVector<Reducer*, 2> reducers_of(ReplicatedModule& module) const;

 private:
  ReplicatedModule* module_;
  StepOptions options_;
  std::optional<Trial> trial_;
  std::vector<Worker> workers_;
  std::vector<StepReport> reports_;
  std::optional<ReplicaGroup> group_;
  std::mutex original_module_mutex_;
  std::mutex modules_mutex_;
  std::vector<std::shared_ptr<ReplicatedModule>> modules_;
};

}  // namespace detddp::detail
