#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <detddp/detail/module_traits.h>
#include <detddp/generator.h>
#include <detddp/range.h>

#include <cstdint>
#include <string>
#include <vector>

namespace detddp {

class DetDDPBase;
template <typename Model>
class DetDDP;

namespace detail {
class ReplicaContext;
}

/// The part of `Replica` that does not depend on the model's type.
class ReplicaBase {
 public:
  explicit ReplicaBase(detail::ReplicaContext& context) : context_(&context) {}

  std::int64_t rank() const;
  /// The rows of the global batch that form this replica's shard.
  Range rows() const;
  c10::Device device() const;
  /// The generator that LibTorch's random calls draw from during the callback.
  Generator& generator() const;

  /// Whether this call only checks the module's copies (see `DetDDPOptions::check_copies`). Its
  /// results are dropped, and its writes to tensors undone. A callback can skip other side effects.
  bool is_trial() const;

  /// Adds `value` to the metric `name`. Record sums over the shard, not means.
  void record(const std::string& name, const at::Tensor& value) const;
  void record(const std::string& name, const at::Scalar& value) const;

  /// All replicas' values, joined along dimension 0 in rank order. Gradients flow back to each.
  /// Every replica makes the same gathers in the same order. Needs `DetDDPOptions::gathers`.
  at::Tensor gather(const at::Tensor& value) const;

 protected:
  torch::nn::Module& copy_of(const DetDDPBase& ddp) const;

 private:
  template <typename Model>
  friend class DetDDP;
  /// What the callback returned for each sample.
  void output(const std::vector<at::Tensor>& values) const;
  /// The tensor on this replica's GPU, safe to use on its stream.
  at::Tensor place(const at::Tensor& tensor) const;
  /// `collect` is called only if the job is traced.
  void trace_input(c10::function_ref<void(std::vector<at::Tensor>&)> collect) const;

  detail::ReplicaContext* context_;
};

/// A callback's handle to its replica's copy of the model. Valid until the callback returns.
template <typename Module>
class Replica : public ReplicaBase {
 public:
  Replica(const ReplicaBase& base, const DetDDPBase& ddp)
      : ReplicaBase(base), module_(&dynamic_cast<Module&>(copy_of(ddp))) {}

  Module* operator->() const { return module_; }
  Module& operator*() const { return *module_; }

  /// This replica's copy of another wrapped model. Its gradients and buffers are reduced too.
  template <typename Other>
  Replica<detail::ModuleOf<Other>> local(const DetDDP<Other>& other) const {
    return {*this, other};
  }

 private:
  Module* module_;
};

}  // namespace detddp
