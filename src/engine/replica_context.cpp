#include "engine/replica_context.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <utility>

#include "engine/executor.h"
#include "engine/graph.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

thread_local ReplicaContext* current_turn = nullptr;

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

}  // namespace

ReplicaContext::ReplicaContext(Pass& pass, std::size_t worker, std::int64_t rank)
    : pass_(&pass),
      slot_(worker),
      rank_(rank),
      stream_(pass.model().generator(rank, pass.options().training)),
      shared_module_lock_(job().shared_module_mutex(), std::defer_lock) {
  copy_of(pass.model());
  current_turn = this;
}

ReplicaContext::~ReplicaContext() { current_turn = nullptr; }

ReplicaContext* ReplicaContext::current() { return current_turn; }
Range ReplicaContext::rows() const { return pass_->options().shape.rows(rank_); }
const ReplicatedModule& ReplicaContext::model() const { return pass_->model(); }
Runtime& ReplicaContext::job() const { return pass_->model().job(); }

Tensors ReplicaContext::all_gather(const std::string& name, at::Tensor value,
                                   ReplicaGroup::Combine combine) {
  if (current_turn == nullptr || current_turn->pass_->meeting() == nullptr) {
    fail(name, " ran outside its replica; detach what a callback keeps");
  }
  return current_turn->pass_->meeting()->all_gather(current_turn->rank_, name, std::move(value),
                                                    combine);
}

ModuleReplica& ReplicaContext::copy_of(ReplicatedModule& model) {
  for (const Use& use : uses_) {
    if (use.model == &model) {
      return *use.copy;
    }
  }
  if (&model.job() != &job()) {
    fail("Replica::local: that model belongs to a Job that has ended; wrap it in this one");
  }
  if (pass_->model().replicas_meet() && !model.replicas_meet()) {
    fail("Replica::local: a model that gathers has all replicas in flight, so the model \"",
         model.name(), "\" needs a copy for each too; wrap it with DetDDPOptions().gathers(true)");
  }
  if (model.lacks_copies() && !shared_module_lock_.owns_lock()) {
    shared_module_lock_.lock();
  }
  ModelSums& sums = pass_->sums_of(model);
  Use& use = uses_.emplace_back(model, pass_->seat(slot_), pass_->options().eval_mode);
  use.sums = &sums;
  return *use.copy;
}

std::string ReplicaContext::name_of(const at::Tensor& tensor) const {
  for (const Use& use : uses_) {
    const ParameterSet& master = use.model->master();
    if (const auto parameter = use.copy->parameter_of(tensor)) {
      return master.parameters()[*parameter].name;
    }
    for (std::size_t buffer = 0; buffer < master.buffers().size(); ++buffer) {
      if (use.copy->buffers()[buffer].is_same(tensor)) {
        return master.buffers()[buffer].name;
      }
    }
  }
  return {};
}

void ReplicaContext::record(const std::string& key, const at::Tensor& value) {
  const auto [entry, added] = records_.emplace(key, value);
  if (!added) {
    entry->second = add_named(key, entry->second, value);
  }
}

void ReplicaContext::trace(const char* stage, c10::function_ref<std::string()> value) {
  if (job().diagnostics().trace() != nullptr) {
    const OperatorLog mute;
    const std::string text = value();
    const at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
    std::ranges::copy(text, static_cast<char*>(bytes.data_ptr()));
    record(trace_key(stage, rank_), bytes);
  }
}

void ReplicaContext::backward_for_others(at::Tensor loss) {
  Tensors anchors = std::exchange(synchronised_, {});
  if (!anchors.empty() && loss.requires_grad()) {
    const GraphSurvey graph = survey_graph(loss);
    std::erase_if(anchors, [&](const at::Tensor& anchor) {
      return graph.nodes.count(anchor.grad_fn().get()) == 0;
    });
  }
  loss.reset();
  if (!anchors.empty()) {
    const Tensors seeds(anchors.size(), at::zeros({}));
    backward(std::move(anchors), seeds, {}, /*keep_graph=*/false);
  }
}

void ReplicaContext::hand_over_gradient(const Use& use, std::size_t parameter) {
  // Which sums this triggers depends on the layout.
  const OperatorLog mute;
  use.sums->add_gradient(slot_, rank_, parameter, use.copy->take_gradient(parameter),
                         pass_->tally(slot_));
}

void ReplicaContext::refuse_leaf(const at::Tensor& leaf) const {
  for (const Use& use : uses_) {
    for (const NamedTensor& original : use.model->master().parameters().tensors) {
      if (original.tensor.is_same(leaf)) {
        fail("its loss depends on the wrapped module's own \"", original.name,
             "\"; call replica->forward, not the module that you wrapped");
      }
    }
  }
  fail(
      "its loss depends on a trainable tensor of shape ", leaf.sizes(),
      " that is not the replica's own; register it in the module, reach a second wrapped model ",
      "with replica.local(other), or use its detach(), as in shard.data.detach().requires_grad_()");
}

void ReplicaContext::backward(Tensors roots, const Tensors& seeds, const Tensors& inputs,
                              bool keep_graph) {
  if (std::ranges::any_of(uses_, [](const Use& use) { return use.copy->has_gradients(); })) {
    fail("it called backward() itself; return the loss, and use torch::autograd::grad for ",
         "gradients that the loss needs");
  }
  synchronised_.clear();
  GraphSurvey graph = survey_graph(roots);
  std::vector<WeakTensor> foreign;
  std::erase_if(graph.leaves, [&](const at::Tensor& leaf) {
    const bool own =
        std::ranges::any_of(
            uses_, [&](const Use& use) { return use.copy->parameter_of(leaf).has_value(); }) ||
        std::ranges::any_of(inputs, [&](const at::Tensor& input) { return input.is_same(leaf); });
    if (!own) {
      foreign.emplace_back(leaf.getIntrusivePtr());
    }
    return !own;
  });

  // Summing a gradient as it arrives finds it in cache, frees it early, and lets its bucket
  // travel while backward goes on. Waiting gives the same bits.
  const bool last_in_slot = pass_->is_last_in_slot(slot_, rank_);
  for (const Use& use : uses_) {
    if (!graph.has_custom_functions) {
      use.copy->set_gradient_hook([this, &use, last_in_slot](std::size_t parameter) {
        hand_over_gradient(use, parameter);
        if (last_in_slot) {
          use.sums->close_gradient(slot_, parameter);
        }
      });
    }
  }

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (foreign.empty()) {
    torch::autograd::backward(roots, seeds, keep_graph);
  } else if (!graph.leaves.empty()) {
    torch::autograd::backward(roots, seeds, keep_graph, /*create_graph=*/false, graph.leaves);
  }

  // A leaf that dies with the graph was the replica's temporary, as in a gradient penalty.
  roots.clear();
  for (const WeakTensor& leaf : foreign) {
    if (auto alive = leaf.lock(); alive) {
      refuse_leaf(at::Tensor(std::move(alive)));
    }
  }
}

void ReplicaContext::finish() {
  const at::NoGradGuard no_grad;
  const StepOptions& options = pass_->options();
  for (const Use& use : uses_) {
    use.copy->check_shared_tensors();
    const std::size_t parameters = use.model->master().parameters().size();
    for (std::size_t parameter = 0; options.gradients && parameter < parameters; ++parameter) {
      hand_over_gradient(use, parameter);
    }
    if (options.buffers) {
      use.sums->add_buffers(slot_, rank_, options.shard_size(rank_), use.copy->buffers(),
                            pass_->tally(slot_));
    }
  }
  trace("draws", [&] { return concat(generator().draws()); });
  for (auto& [key, value] : records_) {
    pass_->tally(slot_).add(key, rank_, std::move(value));
  }
}

}  // namespace detddp::detail
