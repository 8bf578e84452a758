#include "checkpoint/optimizer_fields.h"

#include <ATen/ops/empty_like.h>

#include <detddp/detail/nested.h>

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

}  // namespace

void archive_options(Archive& archive, const std::string& key, const OptimizerKind& kind,
                     torch::optim::OptimizerOptions& options) {
  serialize_fields(archive, key, kind.options(options), [&](auto* field, const auto& value) {
    archive.on_commit([field, value] { *field = value; });
  });
}

void archive_state(Archive& archive, const std::string& key, const OptimizerKind& kind,
                   torch::optim::OptimizerParamState& state, const at::Tensor& parameter) {
  serialize_fields(archive, key, kind.state(state), [&]<typename Value>(Value* field, Value value) {
    if (!archive.loading()) {
      return;
    }
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      value = with_strides_of(parameter, value);
    }
    map_tensors(value, [&](const at::Tensor& tensor) {
      return tensor.defined() ? tensor.to(parameter.device()) : tensor;
    });
    *field = std::move(value);
  });
}

}  // namespace detddp::detail
