// The first call builds a graph, only to find the leaves that the function reaches. They become
// inputs of the autograd node, so its backward pass returns their gradients and accumulates none.

#include <ATen/ThreadLocalState.h>
#include <c10/util/ScopeExit.h>
#include <detddp/digest.h>
#include <detddp/recompute.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <optional>

#include "engine/graph.h"
#include "engine/replica_context.h"
#include "ops/random/stream.h"
#include "support/error.h"
#include "trace/write_journal.h"

namespace detddp::detail {
namespace {

bool needs_gradient(const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

Tensors detached(at::TensorList tensors) {
  Tensors copies;
  for (const at::Tensor& tensor : tensors) {
    copies.push_back(tensor.defined() ? tensor.detach().set_requires_grad(tensor.requires_grad())
                                      : tensor);
  }
  return copies;
}

// On a GPU, reading the values would make the host wait.
std::string digest_on_cpu(Tensors tensors) {
  const OperatorLog mute;
  std::erase_if(tensors, [](const at::Tensor& t) { return !t.defined() || !t.is_cpu(); });
  return digest(tensors);
}

/// What a thread's random calls draw from: its stream, or else LibTorch's default generators.
class RandomState {
 public:
  explicit RandomState(const Tensors& inputs) {
    if (const Generator* stream = scoped_generator()) {
      stream_ = *stream;
      return;
    }
    save(c10::kCPU);
    for (const at::Tensor& input : inputs) {
      if (input.defined() && !input.is_cpu()) {
        save(input.device());
      }
    }
  }

  /// Calls `call` in this state, and then goes back to the present one.
  Tensors replay(c10::function_ref<Tensors()> call) {
    if (stream_) {
      const RandomScope scope{Generator(*stream_)};
      return call();
    }
    Tensors present;
    std::ranges::transform(generators_, std::back_inserter(present), &at::Generator::get_state);
    const auto back = c10::make_scope_exit([&] { restore(present); });
    restore(states_);
    return call();
  }

 private:
  void save(c10::Device device) {
    states_.push_back(
        generators_.emplace_back(at::globalContext().defaultGenerator(device)).get_state());
  }
  void restore(const Tensors& states) {
    for (std::size_t index = 0; index < states.size(); ++index) {
      generators_[index].set_state(states[index]);
    }
  }

  std::optional<Generator> stream_;
  std::vector<at::Generator> generators_;
  Tensors states_;
};

struct Recomputation : torch::CustomClassHolder {
  Recomputation(std::function<Tensors(const Tensors&)> given, const Tensors& inputs)
      : function(std::move(given)), random(inputs) {}

  /// The replica must not keep the nodes of the function's collectives, and with them its graph.
  Tensors call(const Tensors& inputs) {
    ReplicaContext* context = ReplicaContext::current();
    const std::size_t earlier = context != nullptr ? context->collective_nodes() : 0;
    Tensors results = function(inputs);
    has_collectives = context != nullptr && context->drop_collective_nodes_after(earlier);
    return results;
  }
  Tensors backward(const Tensors& saved, const Tensors& gradients);

  std::function<Tensors(const Tensors&)> function;
  RandomState random;
  at::ThreadLocalState modes;
  WriteJournal writes;
  /// Of the first call's thread, afterwards.
  std::uint64_t sequence_nr = 0;
  bool has_collectives = false;
  /// By input: whether it is defined, and so an input of the node.
  std::vector<bool> is_defined;
  Tensors leaves;
  /// Those of the first call, until the node has taken them.
  Tensors outputs;
  std::string digest_of_outputs;
};

// `gradients` has one for each defined output. Returns one for each of `saved`, then of the leaves.
Tensors Recomputation::backward(const Tensors& saved, const Tensors& gradients) {
  Tensors ends = detached(saved);
  Tensors inputs;
  for (std::size_t next = 0; const bool defined : is_defined) {
    inputs.push_back(defined ? ends[next++] : at::Tensor());
  }
  ends.insert(ends.end(), leaves.begin(), leaves.end());

  const auto redo = c10::make_scope_exit([present = writes.present()] { present.undo(); });
  writes.undo();
  // On another thread too, the new nodes must run before those of a captured tensor.
  while (at::sequence_number::peek() < sequence_nr) {
    at::sequence_number::get_and_increment();
  }
  Tensors again = random.replay([&] {
    const at::ThreadLocalStateGuard in_modes(modes);
    return call(inputs);
  });
  if (digest_on_cpu(again) != digest_of_outputs) {
    fail("recompute: the function gave another result the second time, so its gradient would be ",
         "wrong; it must not assign to members, and what it reads must not change before backward");
  }

  std::erase_if(again, [](const at::Tensor& output) { return !output.defined(); });
  Tensors roots;
  Tensors seeds;
  for (std::size_t output = 0; output < again.size(); ++output) {
    if (again[output].requires_grad() && (gradients[output].defined() || has_collectives)) {
      roots.push_back(again[output]);
      seeds.push_back(gradients[output].defined() ? gradients[output]
                                                  : at::zeros_like(again[output]));
    }
  }
  Tensors results(ends.size());
  if (roots.empty()) {
    return results;
  }
  Tensors trainable;
  std::ranges::copy_if(ends, std::back_inserter(trainable), needs_gradient);
  // Retained, since a captured tensor leads into a part of the caller's graph that has yet to run.
  Tensors found = torch::autograd::grad(roots, trainable, seeds, /*retain_graph=*/true,
                                        /*create_graph=*/false, /*allow_unused=*/true);
  for (std::size_t end = 0, next = 0; end < ends.size(); ++end) {
    if (needs_gradient(ends[end])) {
      results[end] = std::move(found[next++]);
    }
  }
  return results;
}

struct Recompute : torch::autograd::Function<Recompute> {
  // The last result lets a backward pass start here, as at any collective.
  static Tensors forward(torch::autograd::AutogradContext* ctx, at::TensorList inputs_and_leaves,
                         const c10::intrusive_ptr<Recomputation>& state) {
    ctx->save_for_backward(
        inputs_and_leaves.slice(0, inputs_and_leaves.size() - state->leaves.size()).vec());
    ctx->saved_data["state"] = c10::IValue::make_capsule(state);
    ctx->set_materialize_grads(false);
    Tensors results;
    Tensors constant;
    for (const at::Tensor& output : state->outputs) {
      if (output.defined()) {
        results.push_back(output.detach());
        if (!output.requires_grad()) {
          constant.push_back(results.back());
        }
      }
    }
    ctx->mark_non_differentiable(constant);
    results.push_back(at::zeros({}));
    return results;
  }

  static Tensors backward(torch::autograd::AutogradContext* ctx, const Tensors& gradients) {
    if (at::GradMode::is_enabled()) {
      fail("recompute has no second derivative; call the function directly for a penalty");
    }
    auto& state = static_cast<Recomputation&>(*ctx->saved_data["state"].toCapsule());
    Tensors results = state.backward(ctx->get_saved_variables(), gradients);
    results.emplace_back();
    return results;
  }
};

}  // namespace

Tensors recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs) {
  if (!at::GradMode::is_enabled()) {
    return function(inputs);
  }
  const auto state = c10::make_intrusive<Recomputation>(std::move(function), inputs);
  const Tensors given = detached(inputs);
  {
    const OperatorListener::Scope scope(&state->writes);
    state->outputs = state->call(given);
  }
  Tensors roots;
  std::ranges::copy_if(state->outputs, std::back_inserter(roots), needs_gradient);
  if (roots.empty()) {
    return std::move(state->outputs);
  }
  state->digest_of_outputs = digest_on_cpu(state->outputs);
  GraphSurvey graph = survey_graph(roots);
  if (ReplicaContext* context = ReplicaContext::current()) {
    // The caller's graph will not show these views.
    order_stored_views(graph, context->graph_start(), /*with_rebuilt=*/true);
  }
  state->sequence_nr = at::sequence_number::peek();
  state->leaves = std::move(graph.leaves);
  std::erase_if(state->leaves, [&](const at::Tensor& leaf) {
    return std::ranges::any_of(given, [&](const at::Tensor& input) { return input.is_same(leaf); });
  });

  Tensors ends;
  for (const at::Tensor& input : inputs) {
    state->is_defined.push_back(input.defined());
    if (input.defined()) {
      ends.push_back(input);
    }
  }
  ends.insert(ends.end(), state->leaves.begin(), state->leaves.end());
  const Tensors results = Recompute::apply(at::TensorList(ends), state);
  if (state->has_collectives) {
    ReplicaContext::current()->add_collective_node(results.back());
  }
  Tensors outputs = std::exchange(state->outputs, {});
  for (std::size_t next = 0; at::Tensor& output : outputs) {
    if (output.defined()) {
      output = results[next++];
    }
  }
  return outputs;
}

}  // namespace detddp::detail
