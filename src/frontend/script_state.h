#pragma once

// A TorchScript module can hold state that is neither a parameter nor a buffer. Each thread's copy
// would keep its own, so changes to it are found and refused.

#include <torch/csrc/jit/api/module.h>

#include <cstdint>
#include <vector>

namespace detddp::detail {

/// Hashes of the attributes of a script module and its submodules, but for their modes.
class ScriptState {
 public:
  /// With `tensor_writes`, a write to a tensor that is not registered counts as a change too.
  ScriptState(const torch::jit::Module& script, bool tensor_writes);

  /// The name of an attribute that has changed since construction, or nothing.
  std::string changed() const;

 private:
  struct Attribute {
    c10::intrusive_ptr<c10::ivalue::Object> owner;
    std::size_t slot;
    bool tensor_writes;
    /// Held so that its address cannot be used again.
    c10::IValue value;
    std::uint64_t hash;
  };

  std::vector<Attribute> attributes_;
};

/// Throws `Error` if a method forks, which moves the rest of it to a thread without a stream.
void refuse_forks(const torch::jit::Module& script);

}  // namespace detddp::detail
