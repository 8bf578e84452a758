#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "frontend/module_parts.h"

namespace detddp::detail {

bool is_user_code(const torch::nn::Module& module);

/// The data members of a module and its submodules, as far as `object_bytes` shows them.
class ModuleMembers {
 public:
  explicit ModuleMembers(const ModuleParts& parts);

  /// For each member that held a parameter at first: its submodule, offset and parameter.
  using Parameters = std::vector<std::array<std::size_t, 3>>;
  const Parameters& parameters() const { return parameters_; }

  // See `ModuleAdapter`.
  const std::vector<MemberBytes>& plain() const { return plain_; }
  std::vector<at::Tensor> buffer_members() const;
  void set_buffer_members(const std::vector<at::Tensor>& values) const;
  std::vector<AssignedBuffer> take_assigned_buffers() const;

 private:
  /// A member that held a registered buffer when the module was wrapped.
  struct BufferMember {
    at::Tensor* member;
    std::size_t position;
  };

  const ModuleParts* parts_;
  std::vector<BufferMember> buffers_;
  Parameters parameters_;
  std::vector<MemberBytes> plain_;
};

}  // namespace detddp::detail
