#include "frontend/module_members.h"

#include <detddp/adapters.h>
#include <torch/nn/modules/container/functional.h>

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "frontend/layer_options.h"
#include "frontend/object_bytes.h"
#include "support/dense.h"

namespace detddp::detail {
namespace {

using Bytes = std::span<const std::byte>;

// A tensor is one pointer, so a member that holds it is an aligned word with that value.
template <typename Visit>
void for_each_word(Bytes object, const Visit& visit) {
  static_assert(sizeof(at::Tensor) == sizeof(void*));
  for (; object.size() >= sizeof(void*); object = object.subspan(sizeof(void*))) {
    const void* value = nullptr;
    std::memcpy(static_cast<void*>(&value), object.data(), sizeof(value));
    visit(object.data(), value);
  }
}

std::unordered_map<const void*, std::size_t> positions_of(const std::vector<NamedTensor>& tensors) {
  std::unordered_map<const void*, std::size_t> positions;
  for (std::size_t position = 0; position < tensors.size(); ++position) {
    // Its owners are the module's list, this list, and any members. A stale word is none of them.
    if (const at::Tensor& tensor = tensors[position].tensor; tensor.use_count() > 2) {
      positions.emplace(tensor.unsafeGetTensorImpl(), position);
    }
  }
  return positions;
}

// What is left of `object` around the `followed` parts.
void add_gaps(const NamedModule& module, Bytes object, std::vector<Bytes> followed,
              std::vector<MemberBytes>& gaps) {
  std::ranges::sort(followed, std::less(), &Bytes::data);
  const bool is_users = is_user_code(*module.module);
  const std::byte* next = object.data();
  for (const Bytes part : followed) {
    if (next < part.data()) {
      gaps.push_back({module.name, {next, part.data()}, is_users});
    }
    next = std::max(next, part.data() + part.size());
  }
  gaps.push_back({module.name, {next, object.data() + object.size()}, is_users});
}

}  // namespace

// TorchScript is none, since ScriptState watches all that it can change.
bool is_user_code(const torch::nn::Module& module) {
  const std::type_info& type = typeid(module);
  return type == typeid(torch::nn::FunctionalImpl) ||
         (type != typeid(ScriptAdapter) && type != typeid(AnyAdapter) &&
          !std::string_view(type.name()).starts_with("N5torch2nn"));
}

ModuleMembers::ModuleMembers(const ModuleParts& parts) : parts_(&parts) {
  const auto buffers = positions_of(parts.buffers);
  const auto parameters = positions_of(parts.parameters);
  for (std::size_t index = 0; index < parts.modules.size(); ++index) {
    const auto& [name, module] = parts.modules[index];
    const Bytes object = object_bytes(module);
    if (object.empty()) {
      if (const at::Tensor* weight = weight_member(*module)) {
        plain_.push_back({name, std::as_bytes(std::span(weight, 1))});
      }
      continue;
    }
    std::vector<Bytes> followed{base_class_bytes(*module)};
    Bytes searched = is_user_code(*module) ? object : Bytes();
    if (const auto options = LayerOptions::of(*module)) {
      followed.push_back(options->bytes);
      searched = searched.empty() ? options->layer : searched;
    }
    // Bytes that were never written, as in an empty optional or past the object's end, may hold the
    // address of a freed tensor that a new one now has.
    for_each_word(searched, [&](const std::byte* word, const void* value) {
      if (std::ranges::any_of(followed,
                              [&](Bytes part) { return overlap(part, {word, sizeof(value)}); })) {
        return;
      }
      if (const auto buffer = buffers.find(value); buffer != buffers.end()) {
        buffers_.push_back(
            {reinterpret_cast<at::Tensor*>(const_cast<std::byte*>(word)), buffer->second});
        followed.emplace_back(word, sizeof(value));
      } else if (const auto parameter = parameters.find(value); parameter != parameters.end()) {
        parameters_.push_back(
            {index, static_cast<std::size_t>(word - object.data()), parameter->second});
      }
    });
    add_gaps(parts.modules[index], object, std::move(followed), plain_);
  }
}

std::vector<at::Tensor> ModuleMembers::buffer_members() const {
  std::vector<at::Tensor> values;
  values.reserve(buffers_.size());
  for (const BufferMember& buffer : buffers_) {
    values.push_back(*buffer.member);
  }
  return values;
}

void ModuleMembers::set_buffer_members(const std::vector<at::Tensor>& values) const {
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    *buffers_[index].member = values[index];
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
