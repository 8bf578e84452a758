#pragma once

#include <cstddef>
#include <vector>

#include "frontend/module_parts.h"

namespace detddp::detail {

/// The data members of a module and its submodules, as far as `object_bytes` shows them.
class ModuleMembers {
 public:
  explicit ModuleMembers(const ModuleParts& parts);

  /// See `ModuleAdapter`.
  std::vector<AssignedBuffer> take_assigned_buffers() const;

 private:
  /// A member that held a registered buffer when the module was wrapped.
  struct BufferMember {
    at::Tensor* member;
    std::size_t position;
  };

  const ModuleParts* parts_;
  std::vector<BufferMember> buffers_;
};

}  // namespace detddp::detail
