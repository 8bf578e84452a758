#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <detddp/ddp_base.h>
#include <detddp/digest.h>

#include <bit>
#include <cmath>

#include "device/accelerator.h"
#include "device/streams.h"
#include "engine/accumulation.h"
#include "engine/executor.h"
#include "engine/gather.h"
#include "engine/replicated_module.h"
#include "frontend/drop_in.h"
#include "frontend/nn_module_adapter.h"
#include "optim/fused_step.h"
#include "support/error.h"
#include "support/numbers.h"

namespace detddp {
namespace {

using detail::fail;
using detail::kMetricKeyStart;

// In float64: the loss summed over items, and their count. Whole counts add up exactly. The count
// stays on the host, so that no value from a GPU decides what a step does.
constexpr const char* kLossKey = "the loss";
constexpr const char* kCountKey = "the loss's count";
constexpr double kMaxCount = 0x1p36;

at::Tensor scalar(double value) {
  return at::detail::scalar_tensor_static(value, at::kDouble, at::kCPU);
}

detail::StepOptions options_for(const char* what, detail::Runtime& job, const BatchShape& shape) {
  job.check_caller(what);
  if (shape.size < 1 || shape.replicas != job.options().replicas() ||
      shape.ranks != job.dist().ranks()) {
    fail(what, ": the batch was not made for this Job; take it from detddp::make_data_loader, ",
         "make_batch or scatter");
  }
  const Range ranks = shape.busy_ranks();
  const std::int64_t samples =
      ranks.empty() ? 0 : shape.rows(ranks.end - 1).end - shape.rows(ranks.begin).begin;
  return {.what = what, .shape = shape, .ranks = ranks, .samples = samples};
}

Metrics metrics_of(detail::Pass& pass) {
  Metrics metrics{.samples = pass.options().shape.size};
  for (const auto& [key, total] : pass.totals()) {
    if (key.starts_with(kMetricKeyStart)) {
      metrics.sums.emplace(key.substr(kMetricKeyStart.size()), total.cpu());
    }
  }
  return metrics;
}

void check_loss(const Loss& loss) {
  if (std::isnan(loss.count) || loss.count < 0 || loss.count > kMaxCount) {
    fail("the loss's count is ", loss.count, "; return one from 0 to 2^36");
  }
  if (loss.count > 0 &&
      (!loss.value.defined() || loss.value.numel() != 1 || !loss.value.is_floating_point())) {
    fail("the callback returned ",
         loss.value.defined() ? detail::concat(loss.value.scalar_type(), " ", loss.value.sizes())
                              : "an undefined tensor",
         "; return one floating-point number, such as the shard's mean loss");
  }
}

// On a GPU it stays there, since reading it would make the host wait before it queues backward.
at::Tensor weighted(const at::Tensor& loss, double weight) {
  return loss.is_cpu() ? scalar(loss.item<double>() * weight)
                       : loss.detach().reshape({}).to(at::kDouble) * weight;
}

double total_of(detail::Pass& pass, const char* key) {
  const auto found = pass.totals().find(key);
  return found != pass.totals().end() ? found->second.item<double>() : 0;
}

// Records the shard's loss, and differentiates its sum over items, divided by `divisor`.
void train_on(detail::ReplicaContext& context, Loss loss, double divisor, bool gradients) {
  check_loss(loss);
  if (loss.count == 0) {
    context.backward_for_others(std::move(loss.value));
    return;
  }
  const double weight = loss.is_mean ? loss.count : 1;
  context.record(kLossKey, weighted(loss.value, weight));
  context.record(kCountKey, scalar(loss.count));
  context.trace("loss", [&] { return detail::to_text(loss.value.item<double>()); });
  if (!gradients) {
    return;
  }
  if (!loss.value.requires_grad()) {
    fail("its loss depends on no trainable parameter; compute it from replica->forward, and ",
         "return Loss::sum(value, 0) for a shard that has nothing to learn from");
  }
  const detail::Tensors seeds{loss.value.is_cpu() && loss.value.dim() == 0
                                  ? at::Tensor(at::detail::scalar_tensor_static(
                                        weight / divisor, loss.value.scalar_type(), at::kCPU))
                                  : at::full_like(loss.value, weight / divisor)};
  detail::Tensors roots;
  roots.push_back(std::move(loss.value));
  context.backward(std::move(roots), seeds, {}, /*keep_graph=*/false);
}

double ratio(double total, double count) { return count > 0 ? total / count : 0; }

}  // namespace

std::int64_t ReplicaBase::rank() const { return context_->rank(); }
Range ReplicaBase::rows() const { return context_->rows(); }
at::Tensor ReplicaBase::gather(const at::Tensor& value) const {
  return detail::gather(*context_, value);
}
c10::Device ReplicaBase::device() const { return context_->device(); }
Generator& ReplicaBase::generator() const { return context_->generator(); }

void ReplicaBase::record(const std::string& name, const at::Tensor& value) const {
  if (!value.defined() || value.layout() != at::kStrided || value.is_complex()) {
    fail("Replica::record: the value of \"", name, "\" must be a dense tensor of real numbers");
  }
  const at::ScalarType type = value.is_floating_point() ? at::kDouble : at::kLong;
  context_->record(
      std::string(kMetricKeyStart) + name,
      value.detach().to(type, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous));
}

void ReplicaBase::record(const std::string& name, const at::Scalar& value) const {
  record(name, c10::scalar_to_tensor(value));
}

at::Tensor ReplicaBase::place(const at::Tensor& tensor) const {
  if (!tensor.defined()) {
    return tensor;
  }
  if (tensor.device() != device()) {
    const bool uploads = tensor.is_cpu() && tensor.layout() == at::kStrided;
    return (uploads ? detail::accelerator()->pinned(tensor) : tensor)
        .to(device(), tensor.scalar_type(), /*non_blocking=*/true);
  }
  // A loader's tensor belongs to its copy stream, which could otherwise reuse the memory too early.
  if (tensor.layout() == at::kStrided) {
    tensor.record_stream(detail::current_stream(device()));
  }
  return tensor;
}

void ReplicaBase::trace_input(c10::function_ref<void(detail::Tensors&)> collect) const {
  context_->trace("input", [&] {
    detail::Tensors tensors;
    collect(tensors);
    return tensors.empty() ? "unknown" : digest(tensors);
  });
}

torch::nn::Module& ReplicaBase::copy_of(const DetDDPBase& ddp) const {
  return static_cast<detail::NnModuleAdapter&>(context_->copy_of(*ddp.model_).module()).root();
}

DetDDPBase::DetDDPBase(const Job& job, ModulePtr module, const Factory& factory,
                       const DetDDPOptions& options)
    : master_(std::move(module)), batch_dim_(options.batch_dim()) {
  const std::shared_ptr<detail::Runtime>& runtime = detail::Runtime::of(job);
  runtime->check_caller("DetDDP");
  detail::check_range("DetDDP: batch_dim", batch_dim_, 0, 63);
  if (options.gathers()) {
    runtime->check_thread_for_each_replica("DetDDP: with gathers");
  }
  if (master_ && !master_->parameters().empty() && runtime->diagnostics().drew_before_job() &&
      runtime->rng().main().draws() == 0) {
    runtime->diagnostics().notify(
        "built early",
        "DetDDP: the module was built before the Job, so its initial weights do not "
        "follow from the seed; unless you load them, make the Job first");
  }
  // The number of copies is layout, so they must not consume a stream. Replaying the master's
  // draws also gives them its random members that are neither parameters nor buffers.
  Generator stream = runtime->rng().generator("copy");
  if (!master_ && factory) {
    stream = current_generator();
    master_ = factory();
  }
  if (!master_) {
    fail("DetDDP: the module is an empty holder or a null pointer; construct it first");
  }
  if (!job.device().is_cpu()) {
    master_->to(job.device());
  }
  model_ = detail::ReplicatedModule::wrap(
      runtime, std::make_unique<detail::NnModuleAdapter>(detail::ModuleParts(master_), factory),
      {options.name(), options.gathers()}, stream);
}

std::vector<at::Tensor> DetDDPBase::parameters() const {
  std::vector<at::Tensor> tensors;
  for (const detail::NamedTensor& named : model_->master().parameters().tensors) {
    tensors.push_back(named.tensor);
  }
  return tensors;
}

void DetDDPBase::train(bool on) { master()->train(on); }
bool DetDDPBase::is_training() const { return master()->is_training(); }
std::uint64_t DetDDPBase::steps() const { return model_->position.steps; }
const Metrics& DetDDPBase::metrics() const { return model_->metrics; }

at::Tensor DetDDPBase::run_training(const BatchShape& shape, bool by_samples,
                                    const std::function<Loss(const ReplicaBase&)>& loss_of) {
  detail::StepOptions options = options_for("DetDDP::forward_backward", model_->job(), shape);
  options.training = options.gradients = at::GradMode::is_enabled();
  options.buffers = true;

  if (options.training) {
    detail::stop_if_asked(*model_);
  }

  // A count of samples is known beforehand, which saves a pass over the gradients afterwards.
  // Other counts are not. A power of two near that one costs no bit, and keeps float16 in range.
  const auto samples = static_cast<std::uint64_t>(shape.size);
  const auto divisor = static_cast<double>(by_samples ? samples : std::bit_ceil(samples));
  detail::Pass pass(*model_, options);
  pass.run([&](detail::ReplicaContext& context) {
    train_on(context, loss_of(ReplicaBase(context)), divisor, options.gradients);
  });

  const double loss = total_of(pass, kLossKey);
  const double count = total_of(pass, kCountKey);
  Metrics metrics = metrics_of(pass);

  detail::Accumulation* open = model_->accumulation;
  detail::Accumulation alone;
  if (open != nullptr) {
    open->metrics += metrics;
    open->loss += loss;
    open->count += count;
  }
  for (detail::ModelSums& sums : pass.sums()) {
    if (options.gradients && count > 0) {
      (open != nullptr ? *open : alone)
          .add(sums.model(), pass.take_gradients(sums), open != nullptr ? divisor : 1);
    }
  }
  std::move(alone).write(ratio(divisor, count));
  model_->metrics = std::move(metrics);
  at::Tensor mean = scalar(ratio(loss, count));
  pass.commit();
  return mean;
}

at::Tensor DetDDPBase::accumulate(const std::function<void()>& calls) {
  model_->job().check_caller("DetDDP::accumulate");
  if (model_->accumulation != nullptr) {
    fail("DetDDP::accumulate was called inside itself; put all the calls in one");
  }
  detail::Accumulation accumulation;
  model_->accumulation = &accumulation;
  const auto close = c10::make_scope_exit([&] { model_->accumulation = nullptr; });
  calls();

  const double count = accumulation.count;
  const double loss = ratio(accumulation.loss, count);
  model_->metrics = accumulation.metrics;
  std::move(accumulation).write(ratio(1, count));
  return scalar(loss);
}

void DetDDPBase::step(torch::optim::Optimizer& optimizer) {
  model_->job().check_caller("DetDDP::step");
  if (model_->accumulation != nullptr) {
    fail("DetDDP::step was called inside accumulate, which writes .grad at its end; step after it");
  }
  detail::fused_step(model_->job().workers(), optimizer);
}

Metrics DetDDPBase::run_evaluation(const BatchShape& shape,
                                   const std::function<void(const ReplicaBase&)>& measure) {
  detail::StepOptions options = options_for("DetDDP::evaluate", model_->job(), shape);
  if (!shape.exact) {
    fail("DetDDP::evaluate: this sampler drops or repeats samples, so they would not count once ",
         "each; use Tail::Keep, and no weights");
  }
  options.eval_mode = true;
  const at::NoGradGuard no_grad;
  detail::Pass pass(*model_, options);
  pass.run([&](detail::ReplicaContext& context) { measure(ReplicaBase(context)); });
  pass.commit();
  return metrics_of(pass);
}

detail::Tensors DetDDPBase::run_forward(const detail::Tensors& inputs,
                                        const detail::ForwardShard& forward) {
  return detail::drop_in_forward(*model_, is_training(), batch_dim_, inputs, forward);
}

}  // namespace detddp
