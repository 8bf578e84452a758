#include "engine/gather.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "engine/tensor_spec.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

struct Gather : torch::autograd::Function<Gather> {
  // The second result lets a backward pass start here without keeping the first alive.
  static Tensors forward(torch::autograd::AutogradContext* ctx, const at::Tensor& value,
                         const std::string& name, std::int64_t rank) {
    // A copy, since the others may still read it when this replica goes on.
    Tensors parts = ReplicaContext::all_gather(name, value.clone(at::MemoryFormat::Contiguous),
                                               [](std::span<Partial<at::Tensor>> values) {
                                                 Tensors all;
                                                 for (const Partial<at::Tensor>& partial : values) {
                                                   all.push_back(partial.value);
                                                 }
                                                 return all;
                                               });
    std::int64_t first_row = 0;
    for (std::int64_t earlier = 0; earlier < rank; ++earlier) {
      first_row += parts[earlier].size(0);
    }
    for (at::Tensor& part : parts) {
      part = part.to(value.device());
    }
    ctx->saved_data["rows"] = std::tuple(name, first_row, value.size(0));
    return {at::cat(parts), at::zeros({})};
  }

  static Tensors backward(torch::autograd::AutogradContext* ctx, const Tensors& gradients) {
    if (at::GradMode::is_enabled()) {
      fail("Replica::gather has no second derivative; take the penalty's gradient before it");
    }
    const auto [name, first_row, rows] =
        ctx->saved_data["rows"].to<std::tuple<std::string, std::int64_t, std::int64_t>>();
    const at::ScalarType type = gradients[0].scalar_type();
    const at::Tensor total = ReplicaContext::all_reduce(
        "the backward pass of " + name, gradients[0].to(sum_type(type)).contiguous());
    return {total.narrow(0, first_row, rows).to(gradients[0].device(), type, false, /*copy=*/true),
            {},
            {}};
  }
};

}  // namespace

at::Tensor gather(ReplicaContext& context, const at::Tensor& value) {
  if (!context.module().gathers()) {
    fail("Replica::gather needs all replicas in flight at once; wrap the model with ",
         "DetDDPOptions().gathers(true)");
  }
  if (!value.defined() || value.layout() != at::kStrided || value.dim() == 0) {
    fail("Replica::gather joins dense tensors along dimension 0; give a number unsqueeze(0)");
  }
  // Whatever must agree between the replicas is part of the collective's name.
  const bool trains = at::GradMode::is_enabled() && value.requires_grad();
  const std::string name =
      concat("gather ", context.count_gather(), " of ", trains ? "trainable " : "",
             value.scalar_type(), " rows of shape ", value.sizes().slice(1));
  const Tensors results = Gather::apply(value, name, context.rank());
  if (trains) {
    context.add_collective_node(results[1]);
  }
  return results[0];
}

}  // namespace detddp::detail
