// Calls every operator that LibTorch tags as seeded, with arguments made up from its schema.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

#include "support/checks.h"

namespace detddp::test {
namespace {

constexpr std::int64_t kSize = 4;

// The shapes that an operator's tensors are tried in.
using Shape = std::vector<std::int64_t>;

c10::IValue make_up(const c10::Argument& argument, const Shape& shape, at::ScalarType out_type) {
  const std::string& name = argument.name();
  const std::string type = argument.real_type()->repr_str();
  const auto tensor = [](const Shape& sizes) { return torch::full(sizes, 0.5); };
  if (name == "dropout" || name == "dropout_p" || (name == "p" && type == "float")) {
    return 0.5;
  }
  if (name == "train" || name == "training") {
    return true;
  }
  if (argument.default_value()) {
    return *argument.default_value();
  }
  if (name == "high" && type == "Tensor") {
    return torch::tensor(5);
  }
  if (argument.is_out() && type == "Tensor") {
    return torch::empty(shape, out_type);
  }
  if (name == "batch_sizes" && type == "Tensor") {
    return torch::tensor({2, 2});
  }
  if (name == "weight" && type != "Tensor") {
    return std::vector{tensor(shape)};
  }
  if (name == "hx") {
    const at::Tensor state = tensor({2, shape.size() == 2 ? 2 : kSize, kSize});
    return type == "Tensor" ? c10::IValue(state) : c10::IValue(std::vector{state, state});
  }
  if (name == "params") {
    return std::vector(4, tensor({shape.back(), kSize}));
  }
  switch (argument.type()->kind()) {
    case c10::TypeKind::TensorType:
      return tensor(shape);
    case c10::TypeKind::FloatType:
      return 0.5;
    case c10::TypeKind::BoolType:
      return false;
    case c10::TypeKind::ListType:
      return shape;
    case c10::TypeKind::OptionalType:
      return {};
    default:
      if (name == "n" || name == "num_samples") {
        return kSize;
      }
      return std::int64_t{name == "low" || name == "from" ? 0 : 2};
  }
}

at::ScalarType out_type(const c10::OperatorHandle& op, const c10::Argument& argument) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::native_dropout" && argument.name() == "out1") {
    return torch::kBool;
  }
  return name == "aten::multinomial" ? torch::kLong : torch::kFloat;
}

// A recurrent layer's weights have one block of rows for each gate.
void fit_recurrent_weights(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (const auto index = op.schema().argumentIndexWithName("params")) {
    const std::string& name = op.operator_name().name;
    const std::map<std::string, std::int64_t> gates = {{"aten::lstm", 4}, {"aten::gru", 3}};
    const std::int64_t rows = (gates.contains(name) ? gates.at(name) : 1) * kSize;
    stack[*index] = std::vector(4, torch::full({rows, kSize}, 0.1));
  }
}

// "routed", "refused", "draws nothing", or the error that kept it from running.
std::string fate_of(const c10::OperatorHandle& op) {
  std::string error;
  for (const Shape& shape : {Shape{kSize, kSize}, Shape(3, kSize), Shape(4, kSize)}) {
    const RandomScope scope(StreamKey{});
    torch::jit::Stack stack;
    for (const c10::Argument& argument : op.schema().arguments()) {
      stack.push_back(make_up(argument, shape, out_type(op, argument)));
    }
    fit_recurrent_weights(op, stack);
    try {
      op.callBoxed(stack);
      return scope.generator().draws() > 0 ? "routed" : "draws nothing";
    } catch (const Error&) {
      return "refused";
    } catch (const c10::Error& thrown) {
      error = thrown.what_without_backtrace();
    }
  }
  return error;
}

TEST(SeededOps, EachIsRoutedOrRefusedAndNoneReachesTheGlobalGenerator) {
  // With how each fails to draw on the CPU.
  const std::map<std::string, std::string> exempt = {
      {"aten::_fused_sdp_choice", "draws nothing"},
      {"aten::_scaled_dot_product_flash_attention_for_cpu", "do not support dropout"},
      {"aten::_scaled_dot_product_fused_attention_overrideable", "not implemented"},
      {"aten::_nested_tensor_softmax_with_shape", "Could not run"},
      {"aten::_cudnn_init_dropout_state", "Could not run"}};
  std::map<std::string, int> counts;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !op->hasTag(at::Tag::nondeterministic_seeded)) {
      continue;
    }
    const at::Tensor before = at::detail::getDefaultCPUGenerator().get_state();
    const std::string fate = fate_of(*op);
    EXPECT_TRUE(same_bits(at::detail::getDefaultCPUGenerator().get_state(), before)) << name;
    if (exempt.contains(name.name)) {
      EXPECT_TRUE(mentions(fate, {exempt.at(name.name)})) << name;
    } else {
      EXPECT_TRUE(fate == "routed" || fate == "refused") << name << ": " << fate;
    }
    ++counts[fate];
  }
  EXPECT_GT(counts["routed"], 100);
  EXPECT_GT(counts["refused"], 5);
}

}  // namespace
}  // namespace detddp::test
