#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function_hook.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "engine/device_parameters.h"
#include "engine/replica_buffers.h"
#include "engine/stored_views.h"
#include "trace/write_journal.h"

namespace detddp::detail {

/// The copy of a module that one worker computes with, for one replica after another.
///
/// Its parameters are autograd leaves of their own over the memory of `DeviceParameters`, since
/// concurrent backward passes into one leaf race. Its buffers are private.
class ModuleReplica {
 public:
  /// Without a `copy`, it computes with the wrapped module itself.
  ModuleReplica(ModuleAdapter& original, const ParameterSet& originals,
                const DeviceParameters& values, std::unique_ptr<ModuleAdapter> copy);
  ModuleReplica(const ModuleReplica&) = delete;
  ModuleReplica& operator=(const ModuleReplica&) = delete;
  ~ModuleReplica() = default;

  ModuleAdapter& module() const { return is_original() ? *original_ : *copy_; }
  bool is_original() const { return copy_ == nullptr; }
  ReplicaBuffers& buffers() { return buffers_; }
  /// The index of the parameter that `leaf` stands for.
  std::optional<std::size_t> parameter_of(const at::Tensor& leaf) const;

  /// Gives each replica a copy of the parameter, among its buffers.
  void allow_writes(std::size_t parameter);

  /// Between steps, calls the user's code on a copy as it was called on the wrapped module. What it
  /// writes to the parameters is undone, since they are shared and have had that write. So is
  /// what it writes to the memory in `written`, which a clone may share with the module.
  void repeat(c10::function_ref<void(ModuleAdapter&)> change,
              const std::vector<WriteJournal::Write>& written = {});

  /// Resets the copy to the wrapped module's state, whichever replica used it last.
  void begin(const std::vector<bool>& modes);
  /// Moves what the replica assigned to a buffer's member into that buffer.
  void adopt_assigned_buffers();
  /// Drops the gradients. For the wrapped module itself, puts back all that the replica changed.
  void end();

  /// Until `end`, `hook` is called during backward when a parameter's only leaf has its gradient.
  void set_gradient_hook(std::function<void(std::size_t parameter)> hook);
  bool has_gradients() const;
  /// Removes the gradient from the parameter's leaves. Undefined if there is none.
  at::Tensor take_gradient(std::size_t parameter);

  /// Throws `Error` if a tensor that all replicas share has been written to since `begin`.
  void check_shared_tensors() const;
  /// Whether `set_data` has given a shared parameter other memory since `begin`.
  bool was_rebound(std::size_t parameter) const;
  /// A shared parameter on the CPU whose first bytes have changed since `begin`. That finds a write
  /// through `data()`, which has a version counter of its own.
  std::optional<std::size_t> changed_parameter() const;

 private:
  /// What a parameter of the wrapped module had before a replica computed with it.
  struct AutogradState {
    at::Tensor gradient;
    std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>> hooks;
    std::unique_ptr<torch::autograd::PostAccumulateGradHook> post_accumulate_hook;
  };

  /// What a write to a parameter changes.
  struct Mark {
    std::int64_t versions;
    const void* memory;
    std::uint64_t first_bytes;
  };

  Mark mark_of(std::size_t parameter) const;
  void follow_parameters();
  void reset_buffers();
  static void swap_state(const at::Tensor& parameter, AutogradState& state);

  ModuleAdapter* original_;
  const ParameterSet* originals_;
  const DeviceParameters* values_;
  std::unique_ptr<ModuleAdapter> copy_;
  /// By parameter. There are several if the wrapped module ties what this copy does not.
  std::vector<Tensors> leaves_;
  ska::flat_hash_map<const void*, std::size_t> parameter_of_;
  /// By parameter: whether it is among `buffers_`.
  std::vector<bool> is_private_;
  ReplicaBuffers buffers_;
  StoredViews views_;

  // From `begin` to `end`:
  std::function<void(std::size_t parameter)> gradient_hook_;
  std::vector<Mark> marks_;
  std::vector<bool> original_modes_;
  Tensors original_buffers_;
  std::vector<AutogradState> original_states_;
};

}  // namespace detddp::detail
