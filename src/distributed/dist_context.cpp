#include "distributed/dist_context.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "device/accelerator.h"
#include "device/streams.h"
#include "distributed/collectives.h"
#include "distributed/nccl_transport.h"

namespace detddp::detail {

DistContext::DistContext(ProcessGroup group, Topology topology, std::vector<c10::Device> devices,
                         std::chrono::milliseconds timeout)
    : group_(std::move(group)), topology_(std::move(topology)), devices_(std::move(devices)) {
  for (std::int64_t index = 0; index < std::ssize(devices_); ++index) {
    ranks_by_device_.push_back(ranks().part(index, std::ssize(devices_)));
  }
  if (device().is_cpu() || is_single_device()) {
    return;
  }
  std::ranges::transform(devices_, std::back_inserter(streams_), side_stream);
  if (!group_.alone()) {
    gpu_transport_ =
        std::make_unique<NcclTransport>(accelerator()->nccl(), group_, streams_.front(), timeout);
  }
}

c10::Device DistContext::device_of(std::int64_t rank) const {
  return devices_[std::ranges::upper_bound(ranks_by_device_, rank, {}, &Range::end) -
                  ranks_by_device_.begin()];
}

void DistContext::all_reduce(SumType type, std::span<BucketView> views) {
  c10::OptionalStreamGuard on_side_stream;
  if (gpu_transport_) {
    order_after(streams_.front(), current_stream(device()));
    on_side_stream.reset_stream(streams_.front());
  }
  Transport& host = group_.transport();
  Transport& of_values = gpu_transport_ ? *gpu_transport_ : host;

  FlatBucket bucket = FlatBucket::pack(type, device(), views, packed_);
  reduce_scatter(bucket, topology_, host, of_values, received_);
  if (std::ranges::any_of(views, &BucketView::present)) {
    all_gather(bucket, of_values);
    bucket.unpack();
  }
}

void DistContext::synchronize() {
  join_streams();
  // A process that went on could end the job while its last bytes are still on their way.
  if (gpu_transport_) {
    gpu_transport_->synchronize();
    group_.agree({"the end of a sum"});
  }
}

// On every GPU, since the values that a stream still reads may be the caller's to overwrite.
void DistContext::join_streams() const {
  for (const c10::Stream& stream : streams_) {
    order_after(current_stream(stream.device()), stream);
  }
}

void DistContext::close(const std::string& reason) noexcept {
  if (gpu_transport_) {
    gpu_transport_->close(reason);
  }
  group_.close(reason);
}

}  // namespace detddp::detail
