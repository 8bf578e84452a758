#include "checkpoint/optimizer_part.h"

#include <ATen/ops/empty_like.h>

#include <memory>
#include <set>

#include <detddp/detail/nested.h>

#include "optim/optimizer_state.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

template <typename Value>
Value serialize_field(Archive& archive, const std::string& key, const Value& value) {
  if constexpr (requires { archive.serialize(key, value); }) {
    return archive.serialize(key, value);
  } else if constexpr (requires { value.has_value(); }) {
    if (!archive.serialize(key + "/set", value.has_value())) {
      return std::nullopt;
    }
    return serialize_field(archive, key, value.value_or(typename Value::value_type{}));
  } else if constexpr (requires { value.size(); }) {
    // Grown one by one, so that a false length runs out of keys before it runs out of memory.
    Value items;
    const std::size_t size = archive.serialize(key + "/size", value.size());
    for (std::size_t i = 0; i < size; ++i) {
      // NOLINTNEXTLINE(performance-inefficient-vector-operation)
      items.push_back(
          archive.serialize(concat(key, "/", i), archive.loading() ? at::Tensor() : value[i]));
    }
    return items;
  } else {
    return {archive.serialize(key + "/0", std::get<0>(value)),
            archive.serialize(key + "/1", std::get<1>(value))};
  }
}

// `after(field, value)` is given each field's address and its stored value.
template <typename After>
void serialize_fields(Archive& archive, const std::string& prefix, const OptimizerFields& fields,
                      const After& after) {
  for (const OptimizerField& field : fields) {
    std::visit(
        [&](auto* value) {
          after(value, serialize_field(archive, prefix + "/" + field.name, *value));
        },
        field.value);
  }
}

// A file is row-major, but state has its parameter's strides, and strides can change bits.
at::Tensor with_strides_of(const at::Tensor& parameter, const at::Tensor& state) {
  if (!state.defined() || state.is_sparse() || state.sizes() != parameter.sizes() ||
      state.strides() == parameter.strides()) {
    return state;
  }
  return at::empty_like(parameter.detach(), state.scalar_type()).copy_(state);
}

void archive_state(Archive& archive, const std::string& key, torch::optim::Optimizer& optimizer,
                   const OptimizerKind& kind, const at::Tensor& parameter) {
  void* const id = parameter.unsafeGetTensorImpl();
  auto& states = optimizer.state();
  if (!archive.serialize(key + "/has state", states.count(id) > 0)) {
    archive.on_commit([&states, id] { states.erase(id); });
    return;
  }
  if (!archive.loading()) {
    serialize_fields(archive, key, kind.state(*states.at(id)),
                     [](auto* /*field*/, const auto& /*value*/) {});
    return;
  }
  const std::shared_ptr<torch::optim::OptimizerParamState> state = kind.make_state();
  serialize_fields(archive, key, kind.state(*state),
                   [&]<typename Value>(Value* field, Value value) {
                     if constexpr (std::is_same_v<Value, at::Tensor>) {
                       value = with_strides_of(parameter, value);
                     }
                     map_tensors(value, [&](const at::Tensor& tensor) {
                       return tensor.defined() ? tensor.to(parameter.device()) : tensor;
                     });
                     *field = std::move(value);
                   });
  archive.on_commit([&states, id, state] { states[id] = state->clone(); });
}

}  // namespace

void archive_optimizer(Archive& archive, const std::string& prefix,
                       torch::optim::Optimizer& optimizer, const WeightNames& names) {
  const OptimizerKind& kind = kind_of(optimizer, "Checkpoint");
  archive.require(prefix + "/kind", kind.name);
  archive.require(prefix + "/groups", concat(optimizer.param_groups().size()));
  std::set<const void*> seen;
  for (std::size_t index = 0; index < optimizer.param_groups().size(); ++index) {
    torch::optim::OptimizerParamGroup& group = optimizer.param_groups()[index];
    serialize_fields(archive, concat(prefix, "/group ", index), kind.options(group.options()),
                     [&](auto* field, const auto& value) {
                       archive.on_commit([field, value] { *field = value; });
                     });
    for (const at::Tensor& parameter : group.params()) {
      if (!seen.insert(parameter.unsafeGetTensorImpl()).second) {
        continue;
      }
      const auto name = names.find(parameter.unsafeGetTensorImpl());
      const std::string key =
          concat(prefix, "/", name != names.end() ? name->second : concat("#", seen.size() - 1));
      archive.require(key + "/place", concat("number ", seen.size() - 1, ", in group ", index,
                                             ", of shape ", parameter.sizes()));
      archive_state(archive, key, optimizer, kind, parameter);
    }
  }
}

}  // namespace detddp::detail
