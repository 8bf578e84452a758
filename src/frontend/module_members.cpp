#include "frontend/module_members.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "frontend/object_bytes.h"

namespace detddp::detail {
namespace {

// A tensor is one pointer, so a member that holds it is an aligned word with that value.
template <typename Visit>
void for_each_word(std::span<const std::byte> object, const Visit& visit) {
  static_assert(sizeof(at::Tensor) == sizeof(void*));
  for (; object.size() >= sizeof(void*); object = object.subspan(sizeof(void*))) {
    const void* value = nullptr;
    std::memcpy(static_cast<void*>(&value), object.data(), sizeof(value));
    visit(object.data(), value);
  }
}

}  // namespace

ModuleMembers::ModuleMembers(const ModuleParts& parts) : parts_(&parts) {
  std::unordered_map<const void*, std::size_t> position_of;
  for (std::size_t position = 0; position < parts.buffers.size(); ++position) {
    position_of.emplace(parts.buffers[position].tensor.unsafeGetTensorImpl(), position);
  }
  std::unordered_set<const void*> seen;
  for (const NamedModule& layer : parts.modules) {
    if (!seen.insert(layer.module.get()).second) {
      continue;
    }
    for_each_word(object_bytes(layer.module), [&](const std::byte* word, const void* value) {
      // Its owners are the module's list, `parts`, and any members. A stale word is none of them.
      if (const auto found = position_of.find(value);
          found != position_of.end() && parts.buffers[found->second].tensor.use_count() > 2) {
        buffers_.push_back(
            {reinterpret_cast<at::Tensor*>(const_cast<std::byte*>(word)), found->second});
      }
    });
  }
}

std::vector<AssignedBuffer> ModuleMembers::take_assigned_buffers() const {
  std::vector<AssignedBuffer> assigned;
  for (const auto& [member, position] : buffers_) {
    if (const at::Tensor& buffer = parts_->buffers[position].tensor; !member->is_same(buffer)) {
      assigned.push_back({position, std::exchange(*member, buffer)});
    }
  }
  return assigned;
}

}  // namespace detddp::detail
