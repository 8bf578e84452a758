#include "frontend/drop_in.h"

#include <ATen/ATen.h>
#include <detddp/digest.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

#include "engine/commit.h"
#include "engine/early_stop.h"
#include "engine/executor.h"
#include "support/error.h"
#include "support/wire.h"

namespace detddp::detail {
namespace {

using torch::autograd::AutogradContext;

constexpr const char* kForward = "DetDDP::forward";

// A scalar goes to every replica as it is.
bool is_cut(const at::Tensor& tensor) { return tensor.defined() && tensor.dim() > 0; }
bool is_trainable(const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

// What one replica's backward pass needs of its forward pass.
struct ShardGraph {
  Tensors inputs;
  Tensors outputs;
  Tensors buffers;
  Generator stream{StreamKey{}};
  /// By output: where this shard's rows lie in the joined one.
  std::vector<Range> rows;
};

struct SavedForward : torch::CustomClassHolder {
  std::shared_ptr<ReplicatedModule> model;
  StepOptions options;
  StreamPosition position;
  bool had_copies = false;
  std::int64_t batch_dim = 0;
  std::vector<ShardGraph> shards;
  /// What the autograd node takes: these of the inputs, then these of the parameters.
  std::vector<std::size_t> trainable_inputs;
  std::vector<std::size_t> trainable_parameters;
  /// Of the trainable inputs.
  std::vector<c10::Device> input_devices;

  Tensors backward(const Tensors& gradients, bool keep_graph);
};

std::int64_t rows_of(const Tensors& inputs, std::int64_t dim) {
  const auto first = std::ranges::find_if(inputs, is_cut);
  if (first == inputs.end() || first->dim() <= dim || first->size(dim) == 0) {
    fail(kForward,
         ": no argument has rows to share out; pass a tensor with the samples along dimension ",
         dim);
  }
  for (const at::Tensor& input : inputs) {
    if (is_cut(input) ? input.dim() <= dim || input.size(dim) != first->size(dim)
                      : is_trainable(input)) {
      fail(kForward, ": every tensor argument is cut along dimension ", dim,
           ", but two have the shapes ", first->sizes(), " and ", input.sizes(),
           "; use forward_backward for other arguments");
    }
  }
  return first->size(dim);
}

// A stock loader without workers draws from the main stream for each sample, and slices may be
// uneven. The processes are part of this form's recipe, so all may skip to the furthest position.
std::int64_t rows_in_all_processes(Runtime& runtime, std::int64_t rows) {
  Generator& main = runtime.rng().main();
  const std::string own =
      WireWriter().integer(rows).integer(static_cast<std::int64_t>(main.draws())).bytes();
  std::int64_t total = 0;
  for (const std::string& message : runtime.process_group().all_gather({kForward}, own)) {
    WireReader reader(message);
    total += reader.integer();
    main.seek(main.step(), std::max<std::uint64_t>(main.draws(), reader.integer()));
  }
  return total;
}

Tensors cut(const Tensors& inputs, std::int64_t dim, Range rows, c10::Device device) {
  Tensors shard;
  for (const at::Tensor& input : inputs) {
    const at::Tensor part = is_cut(input) ? input.detach().slice(dim, rows.begin, rows.end) : input;
    shard.push_back(part.defined()
                        ? part.to(device, part.scalar_type(), /*non_blocking=*/false, /*copy=*/true)
                        : part);
    if (at::GradMode::is_enabled() && is_trainable(input)) {
      shard.back().requires_grad_();
    }
  }
  return shard;
}

bool can_join(const at::Tensor& a, const at::Tensor& b, std::int64_t dim) {
  return a.dim() > dim && a.dim() == b.dim() &&
         a.sizes().slice(0, dim) == b.sizes().slice(0, dim) &&
         a.sizes().slice(dim + 1) == b.sizes().slice(dim + 1);
}

Tensors join(std::vector<ShardGraph>& shards, std::int64_t dim) {
  Tensors joined(shards.front().outputs.size());
  for (std::size_t output = 0; output < joined.size(); ++output) {
    const at::Tensor& first = shards.front().outputs[output];
    Tensors parts;
    std::int64_t end = 0;
    for (ShardGraph& shard : shards) {
      if (shard.outputs.size() != joined.size() ||
          shard.outputs[output].defined() != first.defined()) {
        fail(kForward,
             ": the replicas returned different numbers of tensors; use forward_backward");
      }
      const at::Tensor& part = shard.outputs[output];
      if (first.defined() && !can_join(first, part, dim)) {
        fail(kForward, ": results are joined along dimension ", dim,
             ", but two replicas' have the shapes ", first.sizes(), " and ", part.sizes(),
             "; use forward_backward for such results");
      }
      shard.rows.push_back({end, end + (part.defined() ? part.size(dim) : 0)});
      end = shard.rows.back().end;
      if (part.defined()) {
        parts.push_back(part.detach().to(first.device()));
      }
    }
    joined[output] = parts.empty() ? at::Tensor() : at::cat(parts, dim);
  }
  return joined;
}

// With a backward pass, in which a lost tie shows.
void end_trial(ReplicaContext& context, ShardGraph shard) {
  Tensors values;
  Tensors roots;
  Tensors seeds;
  for (at::Tensor& output : shard.outputs) {
    values.push_back(output.defined() ? output.detach().clone() : output);
    if (at::GradMode::is_enabled() && is_trainable(output)) {
      seeds.push_back(at::randn(output.sizes(), output.options()));
      roots.push_back(std::move(output));
    }
  }
  context.output(values);
  if (!roots.empty()) {
    context.backward(std::move(roots), seeds, shard.inputs, /*keep_graph=*/false);
  }
}

Tensors SavedForward::backward(const Tensors& gradients, bool keep_graph) {
  model->runtime().check_caller("The backward pass of DetDDP::forward");
  if (had_copies && !model->has_copies()) {
    fail(kForward, ": the module was changed between this call and its backward pass, and its ",
         "copies have been dropped; change it after backward");
  }
  StepOptions backward_options = options;
  backward_options.what = "The backward pass of DetDDP::forward";
  backward_options.resumes = position;
  backward_options.gradients = true;
  backward_options.buffers = false;
  // The caller's loss is a mean over this process's slice, and the job's is over all of them.
  const double fraction =
      static_cast<double>(options.samples) / static_cast<double>(options.shape.size);

  StepResult result =
      Executor(model->runtime()).run(*model, backward_options, [&](ReplicaContext& context) {
        ShardGraph& shard = shards[context.rank() - options.ranks.begin];
        context.generator() = shard.stream;
        context.copy_of(*model).buffers().restore(shard.buffers);
        Tensors roots;
        Tensors seeds;
        for (std::size_t output = 0; output < gradients.size(); ++output) {
          if (gradients[output].defined() && is_trainable(shard.outputs[output])) {
            roots.push_back(shard.outputs[output]);
            seeds.push_back(gradients[output]
                                .slice(batch_dim, shard.rows[output].begin, shard.rows[output].end)
                                .to(roots.back().device()) *
                            fraction);
          }
        }
        if (!keep_graph) {
          shard.outputs.clear();
        }
        if (!roots.empty()) {
          context.backward(std::move(roots), seeds, shard.inputs, keep_graph);
        }
      });

  Tensors results;
  for (const std::size_t input : trainable_inputs) {
    Tensors parts;
    for (ShardGraph& shard : shards) {
      const at::Tensor gradient = std::exchange(shard.inputs[input].mutable_grad(), {});
      parts.push_back((gradient.defined() ? gradient : at::zeros_like(shard.inputs[input]))
                          .to(input_devices[results.size()]));
    }
    // In the caller's scale again: whatever made the input may be a wrapped model too.
    results.push_back(at::cat(parts, batch_dim).mul_(1 / fraction));
  }
  // These go to the caller's graph, in which the parameters may have other uses too.
  Tensors of_parameters = std::exchange(result.modules.front().gradients, {});
  commit(std::move(result));
  for (const std::size_t parameter : trainable_parameters) {
    results.push_back(std::move(of_parameters[parameter]));
  }
  if (!keep_graph) {
    shards.clear();
  }
  return results;
}

// Not a variable_list, which apply() would take for inputs of the node.
struct Results {
  Tensors tensors;
  /// Indices of the defined ones, which are the node's outputs.
  std::vector<std::int64_t> defined;
  c10::intrusive_ptr<SavedForward> saved;
};

struct DetDDPForward : torch::autograd::Function<DetDDPForward> {
  static Tensors forward(AutogradContext* ctx, at::TensorList trainable, const Results& results) {
    const SavedForward& saved = *results.saved;
    // Saved so that autograd refuses a backward pass after the weights have changed.
    ctx->save_for_backward(trainable.slice(saved.trainable_inputs.size()).vec());
    ctx->saved_data["saved"] = c10::IValue::make_capsule(results.saved);
    ctx->saved_data["defined"] = results.defined;
    ctx->set_materialize_grads(false);

    Tensors outputs;
    Tensors constant;
    for (const std::int64_t output : results.defined) {
      outputs.push_back(results.tensors[output]);
      if (std::ranges::none_of(saved.shards, [&](const ShardGraph& shard) {
            return shard.outputs[output].requires_grad();
          })) {
        constant.push_back(outputs.back());
      }
    }
    ctx->mark_non_differentiable(constant);
    return outputs;
  }

  static Tensors backward(AutogradContext* ctx, const Tensors& given) {
    if (at::GradMode::is_enabled()) {
      fail(kForward,
           " has no second derivative; compute a gradient penalty inside forward_backward");
    }
    ctx->get_saved_variables();
    auto& saved = static_cast<SavedForward&>(*ctx->saved_data["saved"].toCapsule());
    if (saved.shards.empty() || saved.shards.front().outputs.empty()) {
      fail(kForward, ": an earlier backward pass freed this graph; give that one retain_graph");
    }
    const std::vector<std::int64_t> defined = ctx->saved_data["defined"].toIntVector();
    Tensors gradients(saved.shards.front().outputs.size());
    for (std::size_t i = 0; i < defined.size(); ++i) {
      gradients[defined[i]] = given[i];
    }
    Tensors results =
        saved.backward(gradients, torch::autograd::get_current_graph_task_keep_graph());
    results.emplace_back();
    return results;
  }
};

Tensors attach(Results results, const Tensors& inputs) {
  SavedForward& saved = *results.saved;
  Tensors trainable;
  const auto take = [&](const at::Tensor& tensor, std::size_t index,
                        std::vector<std::size_t>& taken) {
    if (is_trainable(tensor)) {
      trainable.push_back(tensor);
      taken.push_back(index);
    }
  };
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    take(inputs[input], input, saved.trainable_inputs);
  }
  std::ranges::transform(trainable, std::back_inserter(saved.input_devices), &at::Tensor::device);
  const UniqueTensors& parameters = saved.model->originals()->parameters();
  for (std::size_t parameter = 0; parameter < parameters.size(); ++parameter) {
    take(parameters[parameter].tensor, parameter, saved.trainable_parameters);
  }
  for (std::int64_t output = 0; output < std::ssize(results.tensors); ++output) {
    if (results.tensors[output].defined()) {
      results.defined.push_back(output);
    }
  }
  if (!trainable.empty() && !results.defined.empty()) {
    const Tensors outputs = DetDDPForward::apply(at::TensorList(trainable), results);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      results.tensors[results.defined[i]] = outputs[i];
    }
  }
  return std::move(results.tensors);
}

}  // namespace

Tensors drop_in_forward(ReplicatedModule& model, bool is_training, std::int64_t batch_dim,
                        const Tensors& inputs, const ForwardShard& forward) {
  Runtime& runtime = model.runtime();
  runtime.check_caller(kForward);
  const bool differentiable = at::GradMode::is_enabled();
  if (differentiable && model.accumulation()) {
    fail(kForward, " was called inside accumulate, which cannot see its loss; scale the loss and ",
         "call backward() several times, or use forward_backward");
  }
  const std::int64_t rows = rows_of(inputs, batch_dim);
  const bool training = differentiable && is_training;
  if (training) {
    stop_if_asked(model);
  }
  const Range ranks{runtime.dist().ranks().begin,
                    std::min(runtime.dist().ranks().end, runtime.dist().ranks().begin + rows)};

  const auto saved = c10::make_intrusive<SavedForward>();
  saved->model = model.shared_from_this();
  saved->options = {.what = kForward,
                    .shape = {.size = rows_in_all_processes(runtime, rows)},
                    .ranks = ranks,
                    .samples = rows,
                    .training = training,
                    .may_use_others = false,
                    .buffers = true};
  saved->position = model.position();
  saved->batch_dim = batch_dim;
  saved->shards.resize(ranks.size());

  StepResult result = Executor(runtime).run(model, saved->options, [&](ReplicaContext& context) {
    const std::int64_t index = context.rank() - ranks.begin;
    ShardGraph of_trial;
    ShardGraph& shard = context.is_trial() ? of_trial : saved->shards[index];
    shard.inputs =
        cut(inputs, batch_dim, Range{0, rows}.part(index, ranks.size()), context.device());
    context.trace("input", [&] { return digest(shard.inputs); });
    // A module may work in place on its input, which autograd forbids on a leaf.
    Tensors arguments = shard.inputs;
    for (at::Tensor& argument : arguments) {
      argument = is_trainable(argument) ? argument.clone() : argument;
    }
    shard.outputs = forward(ReplicaBase(context), arguments);
    context.trace("output", [&] { return digest(shard.outputs); });
    if (context.is_trial()) {
      end_trial(context, std::move(shard));
    } else if (differentiable) {
      shard.buffers = context.copy_of(model).buffers().save();
      shard.stream = context.generator();
    }
  });

  saved->had_copies = model.has_copies();
  Tensors joined = join(saved->shards, batch_dim);
  if (training) {
    model.add_processes_to_recipe();
  }
  commit(std::move(result));
  return differentiable ? attach({std::move(joined), {}, saved}, inputs) : joined;
}

}  // namespace detddp::detail
