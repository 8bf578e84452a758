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
  OptimizerFields (*options)(torch::optim::OptimizerOptions&);
  OptimizerFields (*state)(torch::optim::OptimizerParamState&);
  std::unique_ptr<torch::optim::OptimizerParamState> (*make_state)();
};

/// Throws `Error`, on behalf of `who`, unless the optimizer is one of LibTorch's or derives from
/// one.
const OptimizerKind& kind_of(const torch::optim::Optimizer& optimizer, std::string_view who);

}  // namespace detddp::detail
