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

Tensors detached(at::TensorList tensors) {
  Tensors copies;
  for (const at::Tensor& tensor : tensors) {
    copies.push_back(tensor.defined() ? tensor.detach().set_requires_grad(tensor.requires_grad())
                                      : tensor);
  }
  return copies;
}

// Each has a node of its own, at which the function's graph starts. They stay in the caller's
// graph, for a side loss that the function stores.
Tensors aliases(const Tensors& tensors) {
  Tensors views;
  for (const at::Tensor& tensor : tensors) {
    views.push_back(!is_trainable(tensor)             ? tensor
                    : tensor.layout() == at::kStrided ? tensor.alias()
                                                      : tensor.clone());
  }
  return views;
}

std::int64_t versions_of_trainable(Tensors tensors) {
  std::erase_if(tensors, std::not_fn(is_trainable));
  return sum_of_versions(tensors);
}

// The caller's backward pass runs a leaf's hooks, so the one inside it must not.
auto without_hooks(const Tensors& leaves) {
  using Hooks = std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>;
  std::vector<std::pair<Hooks*, Hooks>> taken;
  for (const at::Tensor& leaf : leaves) {
    if (Hooks& hooks = torch::autograd::impl::hooks(leaf); !hooks.empty()) {
      taken.emplace_back(&hooks, std::exchange(hooks, {}));
    }
  }
  return c10::make_scope_exit([taken = std::move(taken)]() mutable {
    for (auto& [place, hooks] : taken) {
      *place = std::move(hooks);
    }
  });
}

/// What the members that hold a replica's buffers hold at one moment.
class BufferMembers {
 public:
  BufferMembers() {
    if (const ReplicaContext* context = ReplicaContext::current()) {
      for (ModuleAdapter* module : context->modules()) {
        values_.emplace_back(module, module->buffer_members());
      }
    }
  }

  void restore() const {
    for (const auto& [module, values] : values_) {
      module->set_buffer_members(values);
    }
  }
  /// The same members, as they are now.
  BufferMembers present() const {
    BufferMembers now = *this;
    for (auto& [module, values] : now.values_) {
      values = module->buffer_members();
    }
    return now;
  }

 private:
  std::vector<std::pair<ModuleAdapter*, Tensors>> values_;
};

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
  BufferMembers members;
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

  const auto redo = c10::make_scope_exit([bytes = writes.present(), held = members.present()] {
    bytes.undo();
    held.restore();
  });
  writes.undo();
  members.restore();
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
         "wrong; it must not assign to plain members, and what it reads must not change before "
         "backward");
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
  std::ranges::copy_if(ends, std::back_inserter(trainable), is_trainable);
  const auto put_back = without_hooks(leaves);
  // Retained, since a captured tensor leads into a part of the caller's graph that has yet to run.
  Tensors found = torch::autograd::grad(roots, trainable, seeds, /*retain_graph=*/true,
                                        /*create_graph=*/false, /*allow_unused=*/true);
  for (std::size_t end = 0, next = 0; end < ends.size(); ++end) {
    if (is_trainable(ends[end])) {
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
  const Tensors given = aliases(inputs);
  const std::int64_t versions = versions_of_trainable(inputs);
  {
    const OperatorListener::Scope scope(&state->writes);
    state->outputs = state->call(given);
  }
  if (versions_of_trainable(inputs) != versions) {
    fail(
        "recompute: the function wrote to an argument in place, as an in-place ReLU does, and the ",
        "second call needs its old value; start with an operator that is not in place");
  }
  Tensors roots;
  std::ranges::copy_if(state->outputs, std::back_inserter(roots), is_trainable);
  if (roots.empty()) {
    return std::move(state->outputs);
  }
  state->digest_of_outputs = digest_on_cpu(state->outputs);
  GraphSurvey graph = survey_graph(roots, given);
  if (ReplicaContext* context = ReplicaContext::current()) {
    // The caller's graph will not show these views.
    order_stored_views(graph, context->graph_start(), /*with_rebuilt=*/true);
  }
  state->sequence_nr = at::sequence_number::peek();
  state->leaves = std::move(graph.leaves);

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
