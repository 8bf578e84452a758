#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/replicated_module.h"

namespace detddp::detail {

/// One replica's use of a worker's copy. The copy starts as the master is, whoever used it last.
/// If the copy is the master itself, the lease's end puts back everything that it changed.
class Lease {
 public:
  using Hooks = std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>;

  Lease(ReplicatedModule& model, Seat seat, bool eval_mode);
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  ReplicatedModule& model() const { return *model_; }
  ModuleReplica& copy() const { return *copy_; }

  bool has_gradients() const;
  /// Removes the gradient from the parameter's leaves. Undefined if there is none.
  at::Tensor take_gradient(std::size_t parameter) const;
  const at::Tensor& first_buffer(std::size_t index) const { return first_buffers_[index]; }
  /// On a GPU it may also be true of running statistics that are as they were.
  bool changed_buffer(std::size_t index) const;

  /// Throws `Error` if a parameter, or a buffer of the master's, was written to.
  void check_shared_tensors() const;

 private:
  ReplicatedModule* model_;
  ModuleReplica* copy_;
  Tensors first_buffers_;
  std::vector<std::int64_t> first_versions_;
  /// On a GPU: each buffer's memory and version at the start.
  std::vector<std::pair<const void*, std::int64_t>> buffer_marks_;
  std::vector<bool> master_modes_;
  std::int64_t first_buffer_versions_ = 0;
  Tensors master_gradients_;
  std::vector<Hooks> master_hooks_;
};

}  // namespace detddp::detail
