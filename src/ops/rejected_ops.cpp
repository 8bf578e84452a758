#include "ops/rejected_ops.h"

#include <algorithm>
#include <array>

#include "device/accelerator.h"
#include "ops/overrides.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

struct WayRound {
  /// How the names of the operator and of its kernel start, after any underscore.
  std::string_view prefix;
  std::string_view advice;
};

constexpr std::string_view kOnTheCpu =
    "run that step on the CPU with .cpu(), which autograd follows";
constexpr std::string_view kShorterAxes =
    "keep each resampled axis to 8192 values or fewer, use nearest interpolation or avg_pool2d, or "
    "run that step on the CPU with .cpu()";
constexpr std::string_view kGatherMaxima =
    "pool the detached input with indices, and gather() those from the flattened input";
constexpr std::string_view kPadBySelection =
    "pad with index_select(), or with cat() of slices and their flip() or expand()";

constexpr std::array<WayRound, 23> kWaysRound = {{
    {"adaptive_avg_pool", kShorterAxes},
    {"adaptive_max_pool", kGatherMaxima},
    {"avg_pool3d", "use adaptive_avg_pool3d, or unfold() each axis and take the mean()"},
    {"bincount", "index_add() the weights to zeros"},
    {"ctc_loss", "give ctc_loss the log-probabilities' .cpu(), which autograd follows"},
    {"cumsum", "multiply by a triangular matrix of ones, or run it on the CPU with .cpu()"},
    {"embedding_bag", "use the mode sum or mean, or an Embedding and amax()"},
    {"fractional_max_pool", kGatherMaxima},
    {"grid_sampler", "give grid_sample the .cpu() of its input and grid, which autograd follows"},
    {"histc", "use bucketize() and bincount(), or run it on the CPU with .cpu()"},
    {"index_reduce", "use scatter_reduce() with sum, mean, amax or amin"},
    {"kthvalue", "use a stable sort() and select()"},
    {"max_pool3d", kGatherMaxima},
    {"max_unpool", "scatter() the flattened values into zeros at their indices"},
    {"median", "use a stable sort() and select(), or median() of the whole tensor"},
    {"nanmedian", "use nanquantile(), or nanmedian() of the whole tensor"},
    {"put_", "use index_put_() on the flattened tensor, or accumulate on the CPU with .cpu()"},
    {"reflection_pad", kPadBySelection},
    {"replication_pad", kPadBySelection},
    {"scatter_reduce", "reduce by sum, mean, amax or amin; for a product, sum the logarithms"},
    {"upsample_bi", kShorterAxes},
    {"upsample_linear", kShorterAxes},
    {"upsample_trilinear", kShorterAxes},
}};

const WayRound* way_round(std::string_view name) {
  name.remove_prefix(name.starts_with('_') ? 1 : 0);
  const auto* found = std::ranges::find_if(
      kWaysRound, [&](const WayRound& way) { return name.starts_with(way.prefix); });
  return found != kWaysRound.end() ? found : nullptr;
}

bool reword_rejection(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack& stack) {
  if (keys.highestPriorityTypeId() != gpu_key()) {
    return false;
  }
  try {
    op.redispatchBoxed(keys, &stack);
  } catch (const c10::Error& error) {
    if (const auto explained = explain_rejection(error.msg())) {
      TORCH_CHECK(false, *explained);
    }
    throw;
  }
  return true;
}

bool register_rejection_messages() {
  constexpr std::string_view kSpace = "aten::";
  for (const c10::OperatorHandle& op : overridable_operators()) {
    const std::string_view name = op.operator_name().name;
    if (name.starts_with(kSpace) && way_round(name.substr(kSpace.size())) != nullptr &&
        op.hasKernelForDispatchKey(gpu_key())) {
      add_override(op, reword_rejection);
    }
  }
  return true;
}

}  // namespace

std::optional<std::string> explain_rejection(std::string_view message) {
  const std::size_t end = message.find(" does not have a deterministic implementation");
  if (end == std::string_view::npos) {
    return std::nullopt;
  }
  const std::string_view start = message.substr(0, end);
  const WayRound* way = way_round(start);
  return concat(start, " has no deterministic kernel on this device; ",
                way != nullptr ? way->advice : kOnTheCpu);
}

void install_rejection_messages() {
  [[maybe_unused]] static const bool installed = register_rejection_messages();
}

}  // namespace detddp::detail
