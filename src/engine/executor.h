#pragma once

#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/model_sums.h"
#include "engine/named_sums.h"
#include "engine/replica_context.h"
#include "engine/replica_group.h"
#include "engine/step_trace.h"

namespace detddp::detail {

struct StepOptions {
  /// Names the call to the user, and to the other processes, which must be making the same one.
  const char* what = "";
  /// The batch, as far as all processes know it alike.
  BatchShape shape;
  /// This process's ranks that have samples, and how many they have together.
  Range ranks;
  std::int64_t samples = 0;

  /// Set if this is the backward pass of an earlier call, to the model's position then.
  std::optional<StreamPosition> resumes;

  /// Whether the replicas draw from the training stream.
  bool training = false;
  bool eval_mode = false;
  /// What is summed.
  bool gradients = false;
  bool buffers = false;

  std::int64_t shard_size(std::int64_t rank) const {
    return Range{0, samples}.part(rank - ranks.begin, ranks.size()).size();
  }
};

/// One call of a model over all replicas: it runs their turns on the job's threads, and sums what
/// they produce over all processes. It changes no master until asked to.
class Pass {
 public:
  using Body = c10::function_ref<void(ReplicaContext&)>;

  Pass(ReplicatedModule& model, const StepOptions& options);

  /// If a turn throws in any process, this throws `ReplicaError` in every process.
  void run(Body body);

  // After `run`:

  Totals& totals() { return totals_; }
  /// Of each model that a replica used, the called one first.
  std::list<ModelSums>& sums() { return sums_; }
  Tensors take_gradients(ModelSums& sums);
  /// Writes the masters' buffers, moves the model's streams on, and adds the call to the trace.
  void commit();

  // For the turns:

  ReplicatedModule& model() const { return *model_; }
  const StepOptions& options() const { return options_; }
  ReplicaGroup* meeting() { return meeting_ ? &*meeting_ : nullptr; }
  ModelSums& sums_of(ReplicatedModule& model);
  Seat seat(std::size_t worker) const { return seats_[worker]; }
  NamedSums& tally(std::size_t worker) { return tallies_[worker]; }
  bool is_last_in_slot(std::size_t worker, std::int64_t rank) const {
    return rank + 1 == slots_[worker].end;
  }

 private:
  struct Failure {
    std::int64_t rank;
    std::string message;
    std::exception_ptr cause;
  };

  /// Also fills `seats_`.
  std::vector<Range> cut_into_slots();
  CollectiveFingerprint call_of(const ModelSums& sums) const;
  void run_worker(std::size_t worker, Body body);
  bool take_turn(std::size_t worker, std::int64_t rank, Body body);
  void note(Failure failure);
  std::vector<std::string> exchange_reports();
  void sum_joined_model(const std::string& name);

  ReplicatedModule* model_;
  StepOptions options_;
  StepTrace trace_;
  /// By worker.
  std::vector<Seat> seats_;
  std::vector<Range> slots_;
  std::vector<NamedSums> tallies_;
  std::optional<ReplicaGroup> meeting_;
  Totals totals_;

  std::mutex mutex_;
  std::list<ModelSums> sums_;
  ModelSums* own_sums_;
  std::optional<Failure> failure_;
};

}  // namespace detddp::detail
