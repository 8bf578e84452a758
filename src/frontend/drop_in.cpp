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
#include "engine/trial.h"
#include "frontend/shards.h"
#include "support/error.h"
#include "support/wire.h"

namespace detddp::detail {
namespace {

using torch::autograd::AutogradContext;

bool is_trainable(const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

// What one replica's backward pass needs of its forward pass.
struct ShardGraph {
  Tensors inputs;
  Tensors outputs;
  Tensors buffers;
  Generator stream{StreamKey{}};
  GraphStart start;
  /// By output: where this shard's rows lie in the joined one.
  std::vector<Range> rows;
};

struct SavedForward : torch::CustomClassHolder {
  std::shared_ptr<ReplicatedModule> model;
  StepOptions options;
  StreamPosition position;
  bool had_copies = false;
  bool global_view = false;
  bool is_freed = false;
  Dims input_dims;
  Dims output_dims;
  /// This process's.
  std::vector<ShardGraph> shards;
  /// By output: whether any replica's requires a gradient.
  std::vector<bool> is_differentiable;
  /// What the autograd node takes: these of the inputs, then these of the parameters.
  std::vector<std::size_t> trainable_inputs;
  std::vector<std::size_t> trainable_parameters;
  /// Of the trainable inputs.
  std::vector<c10::Device> input_devices;

  Tensors join_outputs(const std::vector<Tensors>& parts);
  Tensors backward(const Tensors& gradients, bool keep_graph);
  Tensors take_input_gradients(double scale);
};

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

// Each process has a slice of the batch, and shares it out among its own ranks.
StepOptions options_for_slice(Runtime& runtime, std::int64_t rows) {
  const Generator& main = runtime.rng().main();
  if (runtime.diagnostics().exchange_draws_seen(main.draws()) < main.draws() &&
      !runtime.process_group().alone()) {
    runtime.diagnostics().notify(
        "same noise",
        concat(kForward,
               ": the loop or a stock loader drew random numbers, which are the same in "
               "every process, so noise made from them repeats in the global batch; set "
               "global_view in DetDDPOptions and SamplerOptions"));
  }
  const std::int64_t size = rows_in_all_processes(runtime, rows);
  runtime.diagnostics().exchange_draws_seen(main.draws());
  const Range all = runtime.dist().ranks();
  return {.shape = {.size = size},
          .ranks = {all.begin, std::min(all.end, all.begin + rows)},
          .samples = rows};
}

StepOptions options_for_global_batch(Runtime& runtime, const Tensors& inputs, std::int64_t rows) {
  if (ProcessGroup& group = runtime.process_group(); !group.alone()) {
    group.compare(runtime.fingerprint(kForward), {{"the arguments' digest", digest(inputs)}},
                  "with global_view every process passes the whole global batch, so set it in "
                  "SamplerOptions too");
  }
  const BatchShape shape{
      .size = rows, .replicas = runtime.options().replicas(), .ranks = runtime.dist().ranks()};
  const Range ranks = shape.busy_ranks();
  return {
      .shape = shape,
      .ranks = ranks,
      .samples = ranks.empty() ? 0 : shape.rows(ranks.end - 1).end - shape.rows(ranks.begin).begin};
}

// `parts` are the outputs of this process's shards, or with the global view of all.
Tensors SavedForward::join_outputs(const std::vector<Tensors>& parts) {
  Tensors joined = join_shards(parts, output_dims);
  const std::int64_t first_own = global_view ? options.ranks.begin : 0;
  is_differentiable.assign(joined.size(), false);
  for (std::size_t output = 0; output < joined.size(); ++output) {
    Range rows;
    for (std::int64_t index = 0; index < std::ssize(parts); ++index) {
      const at::Tensor& part = parts[index][output];
      rows = {rows.end, rows.end + (part.defined() ? part.size(output_dims[output]) : 0)};
      is_differentiable[output] = is_differentiable[output] || is_trainable(part);
      if (index >= first_own && index - first_own < std::ssize(shards)) {
        shards[index - first_own].rows.push_back(rows);
      }
    }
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
  // Without the global view, the caller's loss is a mean over this process's slice, and the job's
  // is over all of them.
  const double fraction =
      global_view ? 1
                  : static_cast<double>(options.samples) / static_cast<double>(options.shape.size);
  is_freed = !keep_graph;

  StepResult result =
      Executor(model->runtime()).run(*model, backward_options, [&](ReplicaContext& context) {
        ShardGraph& shard = shards[context.rank() - options.ranks.begin];
        context.generator() = shard.stream;
        context.graph_start() = shard.start;
        context.copy_of(*model).buffers().restore(shard.buffers);
        Tensors roots;
        Tensors seeds;
        for (std::size_t output = 0; output < gradients.size(); ++output) {
          if (gradients[output].defined() && is_trainable(shard.outputs[output])) {
            roots.push_back(shard.outputs[output]);
            seeds.push_back(
                gradients[output]
                    .slice(output_dims[output], shard.rows[output].begin, shard.rows[output].end)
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

  // In the caller's scale again: whatever made an input may be a wrapped model too.
  Tensors results = take_input_gradients(1 / fraction);
  // These go to the caller's graph, in which the parameters may have other uses too.
  Tensors of_parameters = result.modules.front().gradients;
  commit(std::move(result));
  for (const std::size_t parameter : trainable_parameters) {
    results.push_back(std::move(of_parameters[parameter]));
  }
  if (!keep_graph) {
    shards.clear();
  }
  return results;
}

Tensors SavedForward::take_input_gradients(double scale) {
  if (trainable_inputs.empty()) {
    return {};
  }
  std::vector<Tensors> parts;
  for (ShardGraph& shard : shards) {
    Tensors& own = parts.emplace_back();
    for (const std::size_t input : trainable_inputs) {
      const at::Tensor gradient = std::exchange(shard.inputs[input].mutable_grad(), {});
      own.push_back(gradient.defined() ? gradient : at::zeros_like(shard.inputs[input]));
    }
  }
  Dims dims;
  for (const std::size_t input : trainable_inputs) {
    dims.push_back(input_dims[input]);
  }
  Tensors joined =
      join_shards(global_view ? all_gather_shards(model->runtime().dist(), parts) : parts, dims);
  for (std::size_t index = 0; index < joined.size(); ++index) {
    joined[index] = joined[index].to(input_devices[index]).mul_(scale);
  }
  return joined;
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
      if (!saved.is_differentiable[output]) {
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
    if (saved.is_freed) {
      fail(kForward, ": an earlier backward pass freed this graph; give that one retain_graph");
    }
    const std::vector<std::int64_t> defined = ctx->saved_data["defined"].toIntVector();
    Tensors gradients(saved.output_dims.size());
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

// What the module returns for these rows twice over.
std::optional<Tensors> outputs_of_doubled(const SavedForward& saved, const Tensors& inputs,
                                          Range rows, const ForwardShard& forward) {
  const at::NoGradGuard no_grad;
  Trial trial(*saved.model, saved.options, [&](ReplicaContext& context) {
    Tensors shard = cut_rows(inputs, saved.input_dims, rows, context.device());
    for (std::size_t index = 0; index < shard.size(); ++index) {
      if (const std::int64_t dim = saved.input_dims[index]; dim != DetDDPOptions::kWhole) {
        shard[index] = at::cat({shard[index], shard[index]}, dim);
      }
    }
    context.output(forward(ReplicaBase(context), shard));
  });
  return trial.error ? std::nullopt : std::optional(std::move(trial.results.outputs));
}

}  // namespace

Tensors drop_in_forward(ReplicatedModule& model, bool is_training, BatchDims& dims,
                        const Tensors& inputs, const ForwardShard& forward) {
  Runtime& runtime = model.runtime();
  runtime.check_caller(kForward);
  const bool differentiable = at::GradMode::is_enabled();
  if (differentiable && model.accumulation()) {
    fail(kForward, " was called inside accumulate, which cannot see its loss; scale the loss and ",
         "call backward() several times, or use forward_backward");
  }
  const auto saved = c10::make_intrusive<SavedForward>();
  std::int64_t rows = 0;
  std::tie(saved->input_dims, rows) = dims.of_inputs(inputs);
  const bool training = differentiable && is_training;
  if (training) {
    stop_if_asked(model);
  }
  saved->model = model.shared_from_this();
  saved->global_view = dims.global_view();
  StepOptions& options = saved->options;
  options = dims.global_view() ? options_for_global_batch(runtime, inputs, rows)
                               : options_for_slice(runtime, rows);
  options.what = kForward;
  options.training = training;
  options.may_use_others = false;
  options.buffers = true;
  const Range ranks = options.ranks;
  // The ranks among which `inputs` are shared out.
  const Range sharers = dims.global_view() ? Range{0, options.shape.replicas} : ranks;
  const auto rows_of = [&](std::int64_t rank) {
    return Range{0, rows}.part(rank - sharers.begin, sharers.size());
  };
  saved->position = model.position();
  saved->shards.resize(ranks.size());

  StepResult result = Executor(runtime).run(model, options, [&](ReplicaContext& context) {
    ShardGraph of_trial;
    ShardGraph& shard = context.is_trial() ? of_trial : saved->shards[context.rank() - ranks.begin];
    shard.inputs = cut_rows(inputs, saved->input_dims, rows_of(context.rank()), context.device());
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
      shard.start = context.graph_start();
    }
  });

  saved->had_copies = model.has_copies();
  std::vector<Tensors> parts;
  std::ranges::transform(saved->shards, std::back_inserter(parts), &ShardGraph::outputs);
  if (dims.global_view()) {
    parts = all_gather_shards(runtime.dist(), parts);
  }
  const Range first = rows_of(sharers.begin);
  saved->output_dims = dims.of_outputs(
      parts.front(), first.size(),
      [&] { return outputs_of_doubled(*saved, inputs, first, forward); }, runtime.diagnostics());
  Tensors joined = saved->join_outputs(parts);
  if (training && !dims.global_view()) {
    model.add_processes_to_recipe();
  }
  commit(std::move(result));
  return differentiable ? attach({std::move(joined), {}, saved}, inputs) : joined;
}

}  // namespace detddp::detail
