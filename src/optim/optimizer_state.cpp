#include "optim/optimizer_state.h"

#include <c10/util/Type.h>

#include <map>
#include <typeindex>

#include "support/error.h"

#define FIELD(name) \
  OptimizerField { #name, &of.name() }

namespace detddp::detail {
namespace {

namespace optim = torch::optim;

OptimizerFields fields(optim::SGDOptions& of) {
  return {FIELD(lr), FIELD(momentum), FIELD(dampening), FIELD(weight_decay), FIELD(nesterov)};
}
OptimizerFields fields(optim::SGDParamState& of) { return {FIELD(momentum_buffer)}; }

template <typename T, typename... Types>
concept OneOf = (std::is_same_v<T, Types> || ...);

OptimizerFields fields(OneOf<optim::AdamOptions, optim::AdamWOptions> auto& of) {
  return {FIELD(lr), FIELD(betas), FIELD(eps), FIELD(weight_decay), FIELD(amsgrad)};
}
OptimizerFields fields(OneOf<optim::AdamParamState, optim::AdamWParamState> auto& of) {
  return {FIELD(step), FIELD(exp_avg), FIELD(exp_avg_sq), FIELD(max_exp_avg_sq)};
}

OptimizerFields fields(optim::RMSpropOptions& of) {
  return {FIELD(lr),           FIELD(alpha),    FIELD(eps),
          FIELD(weight_decay), FIELD(momentum), FIELD(centered)};
}
OptimizerFields fields(optim::RMSpropParamState& of) {
  return {FIELD(step), FIELD(square_avg), FIELD(momentum_buffer), FIELD(grad_avg)};
}

OptimizerFields fields(optim::AdagradOptions& of) {
  return {FIELD(lr), FIELD(lr_decay), FIELD(weight_decay), FIELD(initial_accumulator_value),
          FIELD(eps)};
}
OptimizerFields fields(optim::AdagradParamState& of) { return {FIELD(step), FIELD(sum)}; }

OptimizerFields fields(optim::LBFGSOptions& of) {
  return {FIELD(lr),
          FIELD(max_iter),
          FIELD(max_eval),
          FIELD(tolerance_grad),
          FIELD(tolerance_change),
          FIELD(history_size),
          FIELD(line_search_fn)};
}
OptimizerFields fields(optim::LBFGSParamState& of) {
  return {FIELD(func_evals), FIELD(n_iter),         FIELD(t),        FIELD(prev_loss), FIELD(d),
          FIELD(H_diag),     FIELD(prev_flat_grad), FIELD(old_dirs), FIELD(old_stps),  FIELD(ro),
          FIELD(al)};
}

template <typename Type, typename Base>
OptimizerFields fields_as(Base& object) {
  if (typeid(object) != typeid(Type)) {
    fail("the optimizer holds a ", c10::demangle(typeid(object).name()), " in place of a ",
         c10::demangle_type<Type>(), ", and detddp does not know its fields");
  }
  return fields(static_cast<Type&>(object));
}

template <typename Optimizer, typename Options, typename State>
std::pair<const std::type_index, OptimizerKind> kind(const char* name) {
  return {
      typeid(Options),
      {name, &typeid(Optimizer), &typeid(State), fields_as<Options>, fields_as<State>,
       []() -> std::unique_ptr<optim::OptimizerParamState> { return std::make_unique<State>(); }}};
}

}  // namespace

const OptimizerKind* find_kind(const optim::Optimizer& optimizer) {
  static const std::map<std::type_index, OptimizerKind> kinds = {
      kind<optim::SGD, optim::SGDOptions, optim::SGDParamState>("SGD"),
      kind<optim::Adam, optim::AdamOptions, optim::AdamParamState>("Adam"),
      kind<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>("AdamW"),
      kind<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop"),
      kind<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>("Adagrad"),
      kind<optim::LBFGS, optim::LBFGSOptions, optim::LBFGSParamState>("LBFGS")};
  const optim::OptimizerOptions& defaults = optimizer.defaults();
  const auto found = kinds.find(typeid(defaults));
  return found != kinds.end() ? &found->second : nullptr;
}

}  // namespace detddp::detail
