#include <ATen/ScalarOps.h>
#include <c10/util/ScopeExit.h>
#include <detddp/ddp_base.h>

#include "replica/accumulation.h"
#include "replica/drop_in.h"
#include "replica/model.h"
#include "replica/pass.h"
#include "support/error.h"

namespace detddp {
namespace {

using detail::fail;

constexpr std::string_view kMetricPrefix = "the metric ";
// A float64 pair: the loss summed over items, and their count, which is exact below 2^53.
constexpr const char* kLossKey = "the loss";
constexpr std::int64_t kMaxCount = std::int64_t{1} << 36;

at::Tensor scalar(double value) {
  return at::detail::scalar_tensor_static(value, at::kDouble, at::kCPU);
}

detail::PassOptions options_for(const char* what, detail::JobState& job, const BatchShape& shape) {
  job.check_caller(what);
  if (shape.size < 1 || shape.replicas != job.options().replicas() || shape.ranks != job.ranks()) {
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
    if (key.starts_with(kMetricPrefix)) {
      metrics.sums.emplace(key.substr(kMetricPrefix.size()), total);
    }
  }
  return metrics;
}

void check_loss(const Loss& loss) {
  if (!loss.value.defined() || loss.value.numel() != 1 || !loss.value.is_floating_point()) {
    fail("the callback returned ",
         loss.value.defined() ? detail::concat(loss.value.scalar_type(), " ", loss.value.sizes())
                              : "an undefined tensor",
         "; return one floating-point number, such as the shard's mean loss");
  }
  detail::check_range("the loss's count", loss.count, 0, kMaxCount);
}

// Records the shard's loss, and differentiates its sum over items, divided by `divisor`.
void train_on(detail::Turn& turn, Loss loss, double divisor, bool gradients) {
  check_loss(loss);
  const auto count = static_cast<double>(loss.count);
  const double weight = loss.is_mean || loss.count == 0 ? count : 1;
  if (loss.count > 0) {
    const at::Tensor pair = at::detail::empty_cpu({2}, at::kDouble);
    pair.data_ptr<double>()[0] = loss.value.item<double>() * weight;
    pair.data_ptr<double>()[1] = count;
    turn.record(kLossKey, pair);
  }
  // A shard without items still feeds the others' statistics, and so must take part in backward.
  if (!gradients || (loss.count == 0 && turn.meeting() == nullptr)) {
    return;
  }
  if (!loss.value.requires_grad()) {
    fail("its loss depends on no trainable parameter; compute it from replica->forward, and ",
         "return Loss::sum(value, 0) for a shard that has nothing to learn from");
  }
  const detail::Tensors seeds{at::full_like(loss.value, weight / divisor)};
  detail::Tensors roots;
  roots.push_back(std::move(loss.value));
  turn.backward(std::move(roots), seeds, {}, /*keep_graph=*/false);
}

double reciprocal(std::int64_t count) { return count > 0 ? 1 / static_cast<double>(count) : 0; }

}  // namespace

std::int64_t ReplicaBase::rank() const { return turn_->rank(); }
c10::Device ReplicaBase::device() const { return turn_->job().device(); }
Generator& ReplicaBase::generator() const { return turn_->generator(); }

void ReplicaBase::record(const std::string& name, const at::Tensor& value) const {
  if (!value.defined() || value.layout() != at::kStrided || value.is_complex()) {
    fail("Replica::record: the value of \"", name, "\" must be a dense tensor of real numbers");
  }
  const at::ScalarType type = value.is_floating_point() ? at::kDouble : at::kLong;
  turn_->record(std::string(kMetricPrefix) + name,
                value.detach().to(at::kCPU, type, /*non_blocking=*/false, /*copy=*/true,
                                  at::MemoryFormat::Contiguous));
}

void ReplicaBase::record(const std::string& name, const at::Scalar& value) const {
  record(name, c10::scalar_to_tensor(value));
}

torch::nn::Module& ReplicaBase::copy_of(const DetDDPBase& ddp) const {
  return turn_->copy_of(*ddp.model_).root();
}

DetDDPBase::DetDDPBase(const Job& job, ModulePtr module, const Factory& factory,
                       const DetDDPOptions& options)
    : model_(detail::Model::wrap(detail::JobState::of(job), std::move(module), factory, options)) {}

const DetDDPBase::ModulePtr& DetDDPBase::master() const { return model_->master().root(); }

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
  detail::PassOptions options = options_for("DetDDP::forward_backward", model_->job(), shape);
  options.training = options.gradients = at::GradMode::is_enabled();
  options.buffers = true;

  // A count of samples is known beforehand, which saves a pass over the gradients afterwards.
  const double divisor = by_samples ? static_cast<double>(shape.size) : 1;
  detail::Pass pass(*model_, options);
  pass.run([&](detail::Turn& turn) {
    train_on(turn, loss_of(ReplicaBase(turn)), divisor, options.gradients);
  });

  const auto recorded = pass.totals().find(kLossKey);
  const double* pair =
      recorded != pass.totals().end() ? recorded->second.const_data_ptr<double>() : nullptr;
  const double loss = pair != nullptr ? pair[0] : 0;
  const auto count = static_cast<std::int64_t>(pair != nullptr ? pair[1] : 0);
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
          .add(sums.model(), sums.take_gradients(pass.totals()), open != nullptr ? divisor : 1);
    }
  }
  std::move(alone).write(by_samples ? 1 : reciprocal(count));
  pass.write_buffers();
  model_->metrics = std::move(metrics);
  model_->position.advance(options.training);
  return scalar(count > 0 ? loss / static_cast<double>(count) : 0);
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

  const std::int64_t count = accumulation.count;
  const double loss = count > 0 ? accumulation.loss / static_cast<double>(count) : 0;
  model_->metrics = accumulation.metrics;
  std::move(accumulation).write(reciprocal(count));
  return scalar(loss);
}

Metrics DetDDPBase::run_evaluation(const BatchShape& shape,
                                   const std::function<void(const ReplicaBase&)>& measure) {
  detail::PassOptions options = options_for("DetDDP::evaluate", model_->job(), shape);
  if (!shape.exact) {
    fail("DetDDP::evaluate: this sampler drops or repeats samples, so they would not count once ",
         "each; use Tail::Keep");
  }
  options.eval_mode = true;
  const at::NoGradGuard no_grad;
  detail::Pass pass(*model_, options);
  pass.run([&](detail::Turn& turn) { measure(ReplicaBase(turn)); });
  model_->position.advance(/*training=*/false);
  return metrics_of(pass);
}

detail::Tensors DetDDPBase::run_forward(const detail::Tensors& inputs,
                                        const detail::ForwardShard& forward) {
  return detail::drop_in_forward(*model_, inputs, forward);
}

}  // namespace detddp
