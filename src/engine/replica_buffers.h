#pragma once

#include <detddp/detail/nested.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "engine/parameter_set.h"

namespace detddp::detail {

/// The buffers of one module copy. Each replica that uses the copy starts from the wrapped module's
/// values, in memory of its own. After the buffers come the parameters that replicas may write to.
class ReplicaBuffers {
 public:
  /// `aliases` has, for each of the set's buffers, the copy's tensors that stand for it.
  ReplicaBuffers(const ParameterSet& originals, std::vector<Tensors> aliases)
      : originals_(&originals), aliases_(std::move(aliases)) {}

  std::size_t size() const { return aliases_.size(); }
  const at::Tensor& operator[](std::size_t index) const { return aliases_[index].front(); }

  /// The wrapped module's tensor that an entry stands for.
  const NamedTensor& original(std::size_t index) const;

  void add_parameter(std::size_t parameter, Tensors leaves);
  const std::vector<std::size_t>& parameters() const { return parameters_; }

  /// Gives each entry its value in `initial`.
  void reset(Tensors initial);
  const at::Tensor& initial(std::size_t index) const { return initial_[index]; }
  /// Since `reset`. On a GPU it may also be true of running statistics that are as they were.
  bool has_changed(std::size_t index) const;
  /// Whether something wrote to the initial values, which all replicas share.
  bool initial_was_written() const;

  /// Gives a buffer the shape, dtype and values of `value`.
  void assign(std::size_t index, const at::Tensor& value);

  /// The buffers' memory and version counters, as a graph that outlives its step has saved them.
  Tensors save();
  void restore(std::span<const at::Tensor> saved);

 private:
  void bind(std::size_t index, const at::Tensor& data);

  const ParameterSet* originals_;
  std::vector<Tensors> aliases_;
  std::vector<std::size_t> parameters_;
  /// Whether anything else may refer to the buffers' memory.
  bool is_shared_ = true;
  Tensors initial_;
  std::int64_t initial_versions_ = 0;
  /// On a GPU: each buffer's memory and version after `reset`.
  std::vector<std::pair<const void*, std::int64_t>> marks_;
};

/// `value` in a form that `buffer` can take. Throws `Error` if it has none.
at::Tensor assignable(const at::Tensor& value, const NamedTensor& buffer, c10::Device device);

/// Grows with every write in place to one of the tensors.
std::int64_t sum_of_versions(const Tensors& tensors);

}  // namespace detddp::detail
