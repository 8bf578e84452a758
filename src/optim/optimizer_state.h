#pragma once

// The fields of LibTorch's optimizers, by name. Their own serialisation writes pointer addresses,
// so equal states give different bytes.

#include <torch/optim.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <typeinfo>
#include <variant>
#include <vector>

namespace detddp::detail {

/// Refers to one option, or one part of a parameter's state.
struct OptimizerField {
  const char* name;
  std::variant<bool*, std::int64_t*, double*, at::Tensor*, std::tuple<double, double>*,
               std::optional<std::int64_t>*, std::optional<std::string>*, std::deque<at::Tensor>*,
               std::optional<std::vector<at::Tensor>>*>
      value;
};

using OptimizerFields = std::vector<OptimizerField>;

struct OptimizerKind {
  const char* name;
  const std::type_info* optimizer_type;
  const std::type_info* state_type;
  OptimizerFields (*options)(torch::optim::OptimizerOptions&);
  OptimizerFields (*state)(torch::optim::OptimizerParamState&);
  std::unique_ptr<torch::optim::OptimizerParamState> (*make_state)();
};

/// By the type of its options. Null unless they are those of one of LibTorch's optimizers.
const OptimizerKind* find_kind(const torch::optim::Optimizer& optimizer);

}  // namespace detddp::detail
