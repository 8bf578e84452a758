#include "engine/peer_sum.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "device/streams.h"

namespace detddp::detail {

at::Tensor sum_over_peers(const TensorSpec& spec, std::span<Partial<at::Tensor>> partials,
                          const std::vector<c10::Stream>& streams) {
  for (const c10::Stream& stream : streams) {
    order_after(stream, current_stream(stream.device()));
  }
  // The allocator must learn of each stream that uses memory which another one allocated.
  for (const Partial<at::Tensor>& partial : partials) {
    partial.value.record_stream(
        *std::ranges::find(streams, partial.value.device(), &c10::Stream::device));
  }
  const c10::Stream callers = current_stream(streams.front().device());

  const c10::MultiStreamGuard on_side_streams(streams);
  const auto moved = [](at::Tensor value, c10::Device device) {
    return value.device() == device ? std::move(value) : value.to(device);
  };
  const auto add = [&](at::Tensor left, at::Tensor right) {
    right = moved(std::move(right), left.device());
    return spec.add(std::move(left), std::move(right));
  };
  at::Tensor sum = moved(tree_sum(partials, add), callers.device());
  sum.record_stream(callers);
  return sum;
}

}  // namespace detddp::detail
