#pragma once

#include <detddp/metrics.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/accumulation.h"
#include "engine/buffer_sync.h"
#include "engine/change_tracker.h"
#include "engine/eval_mode.h"
#include "engine/gradient_sync.h"
#include "engine/module_replica.h"
#include "engine/parameter_history.h"
#include "engine/step_form.h"
#include "engine/step_trace.h"
#include "runtime/runtime.h"

namespace detddp::detail {

struct ModuleOptions {
  /// Keys the module's random streams. By default its number in order of construction.
  std::optional<std::string> name;
  bool gathers = false;
  std::map<std::string, Combine> combine;
  bool check_copies = true;
  /// Whether the factory of the copies built the module too.
  bool is_from_factory = false;
};

/// Where a module's replicas are in their random streams.
struct StreamPosition {
  /// Training steps that have succeeded.
  std::uint64_t steps = 0;
  /// Other steps that have succeeded since the last of those.
  std::uint64_t evaluations = 0;
};

/// A wrapped module, with its copies and all else that lasts from one step to the next.
class ReplicatedModule : public std::enable_shared_from_this<ReplicatedModule> {
 public:
  /// Every process calls it, and gets process 0's weights. Each copy is built under `stream`, from
  /// its present position.
  static std::shared_ptr<ReplicatedModule> wrap(std::shared_ptr<Runtime> runtime,
                                                std::unique_ptr<ModuleAdapter> module,
                                                const ModuleOptions& options,
                                                const Generator& stream);
  /// Throws `Error` if the job has no module of this name.
  static std::shared_ptr<ReplicatedModule> find(const RngRegistry& registry,
                                                const std::string& name);

  /// Traces the last weights, which no later step will.
  ~ReplicatedModule();
  ReplicatedModule(const ReplicatedModule&) = delete;
  ReplicatedModule& operator=(const ReplicatedModule&) = delete;

  Runtime& runtime() const { return *runtime_; }
  const std::string& name() const { return entry_->name; }
  const std::shared_ptr<const ParameterSet>& originals() const { return originals_; }
  bool gathers() const { return gathers_; }
  /// Whether its replicas wait for each other, so that each needs a thread and a copy.
  bool has_collectives() const { return gathers_ || runtime_->syncs_batchnorm(); }

  /// If not, the replicas use the wrapped module itself, one after another.
  bool has_copies() const { return !copies_.empty(); }
  std::int64_t copies_per_device() const {
    return has_copies() ? std::ssize(copies_) / std::ssize(broadcast_.by_device()) : 1;
  }
  ModuleReplica& copy(std::size_t device, std::size_t index) const {
    return has_copies() ? *copies_[(device * copies_per_device()) + index] : original();
  }
  /// Computes with the wrapped module itself.
  ModuleReplica& original() const { return *original_; }
  bool can_run_in_turn() const;
  /// Drops the copies, and says why. Throws `Error` if the replicas cannot run in turn.
  void run_in_turn(const std::string& obstacle, const std::string& remedy, bool is_news);

  /// Throws `Error` if the module's structure has changed. Brings the copies and the other GPUs up
  /// to date. With `eval_mode`, one with user code is in that until `end_step`.
  void begin_step(bool eval_mode);
  const std::vector<bool>& modes_in_step() const { return modes_in_step_; }
  void end_step();
  /// Gives each buffer what was assigned to its member on the wrapped module.
  void adopt_assigned_buffers();
  /// Calls `change` on the wrapped module and on each copy.
  void for_each_copy(c10::function_ref<void(ModuleAdapter&)> change);

  /// Null if the copies are not checked, or there are none.
  ChangeTracker* changes() { return changes_ && has_copies() ? &*changes_ : nullptr; }
  /// The other modules that its callbacks have used. Nothing until a call of this kind has
  /// succeeded.
  std::optional<std::set<std::string>>& used_with(CallKind kind) {
    return used_with_[kind.index()];
  }
  CallKind kind_of_call(bool eval_mode) const;
  /// From the next replica on, each has its own copy of the parameter, as of a buffer.
  void allow_writes(std::size_t parameter);
  /// Of the steps that have this key in every process.
  SteadyState& steady_state(const std::string& kind) { return steady_states_[kind]; }
  GradientSync& gradient_sync() { return gradient_sync_; }
  BufferSync& buffer_sync() { return buffer_sync_; }

  /// The start of a replica's stream for the next step.
  Generator generator(std::int64_t rank, bool training) const;
  StreamPosition position() const { return position_; }
  /// Moves the streams on, after a step that succeeded.
  void advance(bool training);
  /// Whether the drop-in form has trained it, whose bits depend on the number of processes.
  bool depends_on_processes() const { return depends_on_processes_; }
  void add_processes_to_recipe();
  /// From a checkpoint.
  void restore(StreamPosition position, bool depends_on_processes);

  /// By parameter.
  std::vector<ParameterHistory>& history() { return history_; }
  /// Before a step writes `gradients`, which are by parameter or none.
  void note_backward(const Tensors& gradients);

  /// Of the last step that had a loss, or of the last accumulation.
  Lazy<Metrics>& metrics() { return metrics_; }
  /// Has a value while `accumulate` runs.
  std::optional<Accumulation>& accumulation() { return accumulation_; }

  /// `call` names the step. A backward pass of an earlier step gives that one's position.
  StepTrace start_trace(const char* call, std::int64_t epoch = 0, std::int64_t batch = 0,
                        const std::optional<StreamPosition>& resumes = {}) const;
  /// Traces the weights that training has ended with.
  void trace_end() const { start_trace("end").write(position_.steps); }

 private:
  ReplicatedModule(std::shared_ptr<Runtime> runtime, std::unique_ptr<ModuleAdapter> module,
                   const ModuleOptions& options);
  void accept(c10::function_ref<void()> change);
  void broadcast_weights();
  void make_copies(const Generator& stream);

  std::shared_ptr<Runtime> runtime_;
  std::unique_ptr<ModuleAdapter> module_;
  bool gathers_;
  std::shared_ptr<const ParameterSet> originals_;
  std::shared_ptr<RngRegistry::Entry> entry_;
  ParameterBroadcast broadcast_;
  std::unique_ptr<ModuleReplica> original_;
  std::vector<std::unique_ptr<ModuleReplica>> copies_;
  GradientSync gradient_sync_;
  BufferSync buffer_sync_;
  std::optional<EvalMode> eval_mode_;
  std::vector<bool> modes_in_step_;
  std::optional<ChangeTracker> changes_;
  std::array<std::optional<std::set<std::string>>, 4> used_with_;
  std::map<std::string, SteadyState> steady_states_;

  StreamPosition position_;
  bool depends_on_processes_ = false;
  std::vector<ParameterHistory> history_{originals_->parameters().size()};
  Lazy<Metrics> metrics_;
  std::optional<Accumulation> accumulation_;
};

}  // namespace detddp::detail
