#pragma once

#include <detddp/random_scope.h>

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <string>

#include "engine/model_sums.h"
#include "engine/named_sums.h"
#include "engine/replica_group.h"

namespace detddp::detail {

class Pass;

/// One replica's share of a pass, on its worker's thread: its random stream and its models' copies.
class ReplicaContext {
 public:
  ReplicaContext(Pass& pass, std::size_t worker, std::int64_t rank);
  ~ReplicaContext();
  ReplicaContext(const ReplicaContext&) = delete;
  ReplicaContext& operator=(const ReplicaContext&) = delete;

  /// The turn that this thread is taking, or null.
  static ReplicaContext* current();

  std::int64_t rank() const { return rank_; }
  Range rows() const;
  c10::Device device() const { return job().dist().device_of(rank_); }
  Runtime& job() const;
  /// The model that was called.
  const ReplicatedModule& model() const;
  Generator& generator() const { return stream_.generator(); }
  /// `ReplicaGroup::meet`, for the turn that this thread is taking. Throws `Error` if there is
  /// none.
  static Tensors all_gather(const std::string& name, at::Tensor value,
                            ReplicaGroup::Combine combine);

  /// The first use of a model makes it part of the pass.
  ModuleReplica& copy_of(ReplicatedModule& model);
  /// The name of a parameter or buffer of this turn's copies, or an empty string.
  std::string name_of(const at::Tensor& tensor) const;

  /// Adds a dense value to one of the pass's named totals.
  void record(const std::string& key, const at::Tensor& value);

  /// Adds this replica's value at one stage to the job's trace. `value` is called only if there is
  /// one.
  void trace(const char* stage, c10::function_ref<std::string()> value);

  /// Numbers this turn's gathers from 1.
  std::int64_t count_gather() { return ++gathers_; }
  /// Notes a synchronised layer or a gather by a scalar result of its autograd node.
  void add_synchronised(at::Tensor anchor) { synchronised_.push_back(std::move(anchor)); }
  /// For a replica whose loss counts for nothing, and may be NaN. Its inputs still moved the
  /// others' statistics, so it runs backward from its synchronised layers, with no gradient of its
  /// own.
  void backward_for_others(at::Tensor loss);

  /// Runs backward into the copies' leaves and `inputs`, at most once in a turn. Throws `Error` if
  /// the graph reaches another trainable leaf that outlives it, whose gradient would be lost.
  void backward(Tensors roots, const Tensors& seeds, const Tensors& inputs, bool keep_graph);

  /// Hands gradients, buffers and records to the pass.
  void finish();

 private:
  struct Use {
    Use(ReplicatedModule& used, ModuleReplica& its_copy) : model(&used), copy(&its_copy) {}
    ~Use() { copy->end(); }

    ReplicatedModule* model;
    ModuleReplica* copy;
    ModelSums* sums = nullptr;
  };

  void hand_over_gradient(const Use& use, std::size_t parameter);
  [[noreturn]] void refuse_leaf(const at::Tensor& leaf) const;

  Pass* pass_;
  std::size_t slot_;
  std::int64_t rank_;
  RandomScope stream_;
  std::unique_lock<std::mutex> shared_module_lock_;
  std::list<Use> uses_;
  std::map<std::string, at::Tensor> records_;
  Tensors synchronised_;
  std::int64_t gathers_ = 0;
};

}  // namespace detddp::detail
