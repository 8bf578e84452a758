// LibTorch's kernels read the shards. Only per-channel float64 numbers travel, and on GPUs they
// stay on the devices.

#include "engine/sync_batchnorm.h"

#include <ATen/ATen.h>
#include <ATen/ops/batch_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/instance_norm_compositeimplicitautograd_dispatch.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include <utility>

#include "device/foreach.h"
#include "engine/replica_context.h"
#include "ops/overrides.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

using torch::autograd::AutogradContext;
using MaybeTensor = std::optional<at::Tensor>;

// instance_norm is built on batch_norm, but its statistics belong to one sample.
thread_local bool in_instance_norm = false;

bool given(const MaybeTensor& tensor) { return tensor && tensor->defined(); }

// Rows of a [3, channels] tensor: the values' count, mean, and sum of squared deviations.
at::Tensor moments_of(const at::Tensor& input) {
  at::Tensor moments = at::zeros({3, input.size(1)}, input.options().dtype(at::kDouble));
  if (input.numel() > 0) {
    const std::int64_t count = input.numel() / input.size(1);
    const auto [mean, variance] = at::batch_norm_update_stats(input, {}, {}, 0);
    moments[0].fill_(count);
    moments[1].copy_(mean);
    moments[2].copy_(variance).mul_(count);
  }
  return moments;
}

// Level by level of the tree, each in one launch.
at::Tensor merge_moments(std::span<Partial<at::Tensor>> values, c10::Device device) {
  Tensors moved;
  std::ranges::transform(values, std::back_inserter(moved),
                         [&](const Partial<at::Tensor>& each) { return each.value.to(device); });
  const at::Tensor all = at::stack(moved);
  std::vector<Partial<double*>> rows;
  for (const Partial<at::Tensor>& each : values) {
    rows.push_back({each.rank, all.data_ptr<double>() + (std::ssize(rows) * all.stride(0))});
  }
  for (std::int64_t ranks = 2; rows.size() > 1; ranks *= 2) {
    std::vector<Partial<double*>> merged;
    std::vector<MergeMomentsTask> tasks;
    for (const Partial<double*>& row : rows) {
      if (!merged.empty() && merged.back().rank / ranks == row.rank / ranks) {
        tasks.push_back({merged.back().value, row.value, static_cast<std::uint64_t>(all.size(2))});
      } else {
        merged.push_back(row);
      }
    }
    run_tasks(device, tasks);
    rows = std::move(merged);
  }
  return all[0];
}

struct Statistics {
  std::string name;
  /// One over the number of values, for each channel, in float64.
  at::Tensor share;
  at::Tensor mean;
  at::Tensor variance;
  double eps;

  // (input - mean) / deviation * weight + bias
  at::Tensor apply(const at::Tensor& input, const at::Tensor& weight,
                   const at::Tensor& bias) const {
    return input.numel() == 0
               ? input.clone()
               : std::get<0>(at::native_batch_norm(input, weight, bias, mean, variance,
                                                   /*training=*/false, 0, eps));
  }
};

struct SyncBatchNorm : torch::autograd::Function<SyncBatchNorm> {
  // The second result lets a backward pass start at this layer without keeping the first alive.
  static Tensors forward(AutogradContext* ctx, const at::Tensor& input, const at::Tensor& weight,
                         const at::Tensor& bias, const Statistics& statistics) {
    ctx->save_for_backward({input, weight, statistics.share, statistics.mean, statistics.variance});
    ctx->saved_data["statistics"] = std::tuple(statistics.name, statistics.eps);
    return {statistics.apply(input, weight, bias), at::zeros({})};
  }

  // With y the normalised input, and means over all replicas, the input's gradient is
  // (g - mean(g) - y * mean(g * y)) * weight / deviation.
  static Tensors backward(AutogradContext* ctx, const Tensors& gradients) {
    if (at::GradMode::is_enabled()) {
      fail("synchronised batchnorm has no second derivative; use BatchNormPolicy::Average");
    }
    const Tensors saved = ctx->get_saved_variables();
    const at::Tensor& input = saved[0];
    const at::Tensor& weight = saved[1];
    const auto [name, eps] = ctx->saved_data["statistics"].to<std::tuple<std::string, double>>();
    const Statistics statistics{name, saved[2], saved[3], saved[4], eps};
    const at::Tensor gradient = gradients[0].contiguous(input.suggest_memory_format());

    at::Tensor of_weight = at::zeros_like(weight);
    at::Tensor of_bias = at::zeros_like(weight);
    if (input.numel() > 0) {
      // The GPU's kernel wants these defined, though it does not read them.
      const at::Tensor none = at::empty({0}, weight.options());
      std::tie(std::ignore, of_weight, of_bias) = at::native_batch_norm_backward(
          gradient, input, weight, statistics.mean, statistics.variance, /*save_mean=*/none,
          /*save_invstd=*/none,
          /*train=*/false, eps, {false, true, true});
    }
    const at::Tensor sums = ReplicaContext::all_reduce(
        "the backward pass of " + name, at::stack({of_weight, of_bias}).to(at::kDouble));

    const at::Tensor scale =
        weight.to(at::kDouble) / (statistics.variance.to(at::kDouble) + eps).sqrt();
    const at::Tensor pull =
        (sums.to(scale.device()) * scale * -statistics.share).to(input.scalar_type());
    std::vector<std::int64_t> along_channels(input.dim(), 1);
    along_channels[1] = input.size(1);
    const at::Tensor of_input = statistics.apply(input, pull[0], pull[1]);
    of_input.addcmul_(gradient, scale.to(input.scalar_type()).view(along_channels));
    return {of_input, of_weight, of_bias, {}};
  }
};

std::string collective_name(const ReplicaContext& context, std::int64_t channels,
                            const MaybeTensor& weight, const MaybeTensor& running_mean) {
  const MaybeTensor& known = given(weight) ? weight : running_mean;
  const std::string tensor = known ? context.name_of(*known) : "";
  const std::size_t dot = tensor.rfind('.');
  return concat("batchnorm ", dot != std::string::npos ? '"' + tensor.substr(0, dot) + "\" " : "",
                "of ", channels, " channels");
}

void update_running(const MaybeTensor& running, const at::Tensor& value, double momentum) {
  if (running && running->defined()) {
    running->variable_data().copy_((running->to(at::kDouble) * (1 - momentum)) +
                                   (value * momentum));
  }
}

at::Tensor batch_norm(const at::Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                      const MaybeTensor& running_mean, const MaybeTensor& running_var,
                      bool training, double momentum, double eps, bool cudnn_enabled) {
  ReplicaContext* context = ReplicaContext::current();
  if (context == nullptr || !context->module().runtime().syncs_batchnorm() || !training ||
      in_instance_norm) {
    return at::compositeimplicitautograd::batch_norm(input, weight, bias, running_mean, running_var,
                                                     training, momentum, eps, cudnn_enabled);
  }
  TORCH_CHECK(input.dim() >= 2 && input.size(1) > 0 && input.is_floating_point(),
              "batch_norm expects a floating-point input with channels, but got ",
              input.scalar_type(), " ", input.sizes());
  const std::int64_t channels = input.size(1);
  for (const MaybeTensor* tensor : {&weight, &bias, &running_mean, &running_var}) {
    const at::Tensor value = tensor->value_or(at::Tensor());
    TORCH_CHECK(!value.defined() || value.numel() == channels, "batch_norm has ", value.numel(),
                " channels, but its input has ", channels);
  }

  const at::Tensor wide = input.to(sum_type(input.scalar_type()));
  const std::string name = collective_name(*context, channels, weight, running_mean);
  const auto merge = [&](std::span<Partial<at::Tensor>> values) {
    return Tensors{merge_moments(values, input.device())};
  };
  const at::Tensor moments =
      ReplicaContext::all_gather(name, moments_of(wide.detach()), merge).front().to(input.device());
  // It matters only if it is below 2, and reading it would make the host wait for a GPU.
  const double count = input.numel() > channels ? 2 : moments[0][0].item<double>();
  TORCH_CHECK(count != 1,
              "Expected more than 1 value per channel when training, over all replicas");
  if (count > 0) {
    update_running(running_mean, moments[1], momentum);
    update_running(running_var, moments[2] * (moments[0] - 1).reciprocal_(), momentum);
  }

  const auto per_channel = [&](const MaybeTensor& tensor, double fallback) {
    return tensor && tensor->defined() ? tensor->to(wide.scalar_type())
                                       : at::full({channels}, fallback, wide.options());
  };
  const at::Tensor share = moments[0].clamp_min(1).reciprocal_();
  const Statistics statistics{name, share, moments[1].to(wide.scalar_type(), false, /*copy=*/true),
                              (moments[2] * share).to(wide.scalar_type()), eps};
  const Tensors results =
      SyncBatchNorm::apply(wide, per_channel(weight, 1), per_channel(bias, 0), statistics);
  if (results[1].requires_grad()) {
    context->add_collective_node(results[1]);
  }
  return results[0].to(input.scalar_type());
}

at::Tensor instance_norm(const at::Tensor& input, const MaybeTensor& weight,
                         const MaybeTensor& bias, const MaybeTensor& running_mean,
                         const MaybeTensor& running_var, bool use_input_stats, double momentum,
                         double eps, bool cudnn_enabled) {
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(in_instance_norm, true)] { in_instance_norm = outer; });
  return at::compositeimplicitautograd::instance_norm(input, weight, bias, running_mean,
                                                      running_var, use_input_stats, momentum, eps,
                                                      cudnn_enabled);
}

bool register_hooks() {
  // Inference mode skips the autograd keys.
  std::vector<c10::DispatchKey> keys = autograd_keys();
  keys.push_back(c10::DispatchKey::CPU);
  if (accelerator() != nullptr) {
    keys.push_back(gpu_key());
  }
  for (const c10::DispatchKey key : keys) {
    replace_kernel("batch_norm", key, torch::CppFunction(TORCH_FN(batch_norm)));
    replace_kernel("instance_norm", key, torch::CppFunction(TORCH_FN(instance_norm)));
  }
  return true;
}

}  // namespace

void install_sync_batchnorm() { [[maybe_unused]] static const bool installed = register_hooks(); }

}  // namespace detddp::detail
