#pragma once

#include <detddp/metrics.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "engine/module_replica.h"
#include "engine/parameter_set.h"
#include "runtime/runtime.h"

namespace detddp::detail {

class Accumulation;

struct ModuleOptions {
  std::optional<std::string> name;
  bool gathers = false;
};

/// Where a model's replicas are in their random streams.
struct StreamPosition {
  /// Training calls that have succeeded.
  std::uint64_t steps = 0;
  /// Other calls that have succeeded since the last of those.
  std::uint64_t evaluations = 0;
};

/// A thread's place in a pass: its endpoint, and its number among that endpoint's threads.
struct Seat {
  std::size_t endpoint = 0;
  std::size_t index = 0;
};

/// A wrapped module: its master, its copies, and what lasts from one call to the next.
class ReplicatedModule : public std::enable_shared_from_this<ReplicatedModule> {
 public:
  /// Every process calls it. Each copy is built under a copy of `stream`.
  static std::shared_ptr<ReplicatedModule> wrap(const std::shared_ptr<Runtime>& job,
                                                std::unique_ptr<ModuleAdapter> module,
                                                const ModuleOptions& options,
                                                const Generator& stream);
  /// Throws `Error` if the job has no model of this name.
  static std::shared_ptr<ReplicatedModule> named(Runtime& job, const std::string& name);

  ReplicatedModule(std::shared_ptr<Runtime> job, std::unique_ptr<ModuleAdapter> module,
                   const ModuleOptions& options);

  /// Traces the last weights, which no later call will.
  ~ReplicatedModule();
  ReplicatedModule(const ReplicatedModule&) = delete;
  ReplicatedModule& operator=(const ReplicatedModule&) = delete;

  Runtime& job() const { return *job_; }
  const std::string& name() const { return entry_->name; }
  bool gathers() const { return gathers_; }
  /// Whether replicas wait for each other, so that each needs a thread and a copy.
  bool replicas_meet() const { return gathers_ || job_->syncs_batchnorm(); }
  const ParameterSet& master() const { return master_; }

  /// Whether the replicas must take turns with the master itself.
  bool lacks_copies() const { return copies_.front()->is_original(); }
  /// On each endpoint.
  std::int64_t seats() const { return std::ssize(copies_) / std::ssize(mirrors_); }
  ModuleReplica& copy(Seat seat) const {
    return *copies_[lacks_copies() ? 0 : (seat.endpoint * seats()) + seat.index];
  }
  /// Throws `Error` if the master's structure has changed. Brings the other GPUs up to date.
  void prepare_call();

  /// The start of a replica's stream for the next call.
  Generator generator(std::int64_t rank, bool training) const;

  /// Moves the streams on, after a call that succeeded.
  void advance(bool training);

  StreamPosition position;
  /// Whether `DetDDP::forward` has trained it, which puts the number of processes in the recipe.
  bool trained_by_forward = false;
  Metrics metrics;
  /// Set while `accumulate` runs.
  Accumulation* accumulation = nullptr;

 private:
  void take_weights_of_process_0();
  void make_copies(const Generator& stream);

  std::shared_ptr<Runtime> job_;
  bool gathers_;
  std::unique_ptr<ModuleAdapter> module_;
  ParameterSet master_;
  std::shared_ptr<RngRegistry::Entry> entry_;
  /// By endpoint.
  std::vector<DeviceParameters> mirrors_;
  std::vector<std::unique_ptr<ModuleReplica>> copies_;
};

}  // namespace detddp::detail
