#include "distributed/dist_context.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "device/accelerator.h"
#include "device/streams.h"
#include "distributed/collectives.h"
#include "support/dense.h"
#include "support/error.h"

namespace detddp::detail {

DistContext::DistContext(ProcessGroup group, Topology topology, std::vector<c10::Device> devices,
                         std::chrono::milliseconds timeout, std::span<const std::string> hosts)
    : group_(std::move(group)), topology_(std::move(topology)), devices_(std::move(devices)) {
  for (std::int64_t index = 0; index < std::ssize(devices_); ++index) {
    ranks_by_device_.push_back(ranks().part(index, std::ssize(devices_)));
    for (const Range& subtree : whole_subtrees(ranks_by_device_.back(), topology_.replicas())) {
      local_subtrees_.push_back({subtree, devices_[index]});
    }
  }
  if (device().is_cpu() || is_single_device()) {
    return;
  }
  std::ranges::transform(devices_, std::back_inserter(streams_), side_stream);
  if (!group_.alone()) {
    group_.allow_skipping();
    subgroups_ = plan_subgroups(topology_, group_.process(), hosts);
    gpu_transport_ =
        std::make_unique<NcclTransport>(accelerator()->nccl(), group_, streams_.front(), timeout);
    watchdog_ = std::make_shared<Watchdog>(*gpu_transport_, device());
  }
}

c10::Device DistContext::device_of(std::int64_t rank) const {
  return devices_[std::ranges::upper_bound(ranks_by_device_, rank, {}, &Range::end) -
                  ranks_by_device_.begin()];
}

void DistContext::all_reduce(std::span<BucketViews> buckets, Transfers extra) {
  if (!device().is_cpu()) {
    all_reduce_on_gpus(buckets, std::move(extra));
    return;
  }
  for (auto& [type, views] : buckets) {
    FlatBucket bucket = FlatBucket::pack(type, views, packed_);
    reduce_scatter(bucket, topology_, group_.transport(), received_);
    if (std::ranges::any_of(views, &BucketView::present)) {
      detail::all_gather(bucket, group_.transport());
      bucket.unpack();
    }
  }
}

void DistContext::all_reduce_on_gpus(std::span<BucketViews> buckets, Transfers extra) {
  for (const c10::Stream& stream : streams_) {
    order_after(stream, current_stream(stream.device()));
  }
  const c10::MultiStreamGuard on_own_streams(streams_);
  std::vector<GpuBucket> packed;
  for (const BucketViews& bucket : buckets) {
    packed.push_back(GpuBucket::pack(bucket, local_subtrees_, topology_.subtrees(group_.process()),
                                     topology_.size()));
  }
  if (gpu_transport_) {
    detail::all_reduce(packed, subgroups_, *gpu_transport_, std::move(extra));
    watchdog_->watch(streams_.front());
  }
  for (std::size_t index = 0; index < packed.size(); ++index) {
    packed[index].unpack(buckets[index]);
  }
}

at::Tensor DistContext::all_gather(std::span<const at::Tensor> own) {
  std::vector<std::int64_t> sizes = own.front().sizes().vec();
  sizes.insert(sizes.begin(), topology_.replicas());
  at::Tensor all = at::empty(sizes, own.front().options().device(device()));
  for (std::int64_t rank = ranks().begin; const at::Tensor& value : own) {
    all[rank++].copy_(value);
  }
  const auto rows_of = [&](std::int64_t process) {
    const Range rows = topology_.ranks(process);
    return elements<std::byte>(all.narrow(0, rows.begin, rows.size()));
  };
  Transfers transfers;
  for (std::int64_t peer = 0; peer < topology_.size(); ++peer) {
    if (peer != group_.process()) {
      transfers.sends.push_back({peer, rows_of(group_.process())});
      transfers.receives.push_back({peer, rows_of(peer)});
    }
  }
  const auto join = c10::make_scope_exit([&] { join_streams(); });
  all_reduce_on_gpus({}, std::move(transfers));
  return all;
}

std::string DistContext::leave_steady_job(const std::string& message) {
  std::string reason = message + kSteadyJobHasEnded;
  close(reason);
  return reason;
}

void DistContext::finish_transfers() {
  if (uses_nccl() && !is_closed_) {
    synchronize();
    // An abort would drop the bytes that NCCL's proxy thread has yet to put on the network.
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  }
}

void DistContext::check_watchdog() { close_on_fault(&Watchdog::rethrow_fault); }
void DistContext::synchronize() { close_on_fault(&Watchdog::wait_for_all); }

void DistContext::close_on_fault(void (Watchdog::*check)()) {
  try {
    if (watchdog_) {
      std::invoke(check, watchdog_);
    }
  } catch (...) {
    close(describe(std::current_exception()));
    throw;
  }
}

// A loss that has not been read may outlive the transport.
void DistContext::stop_watchdog() noexcept {
  if (watchdog_) {
    watchdog_->stop();
  }
}

// On every GPU, since the values that a stream still reads may be the caller's to overwrite.
void DistContext::join_streams() const {
  for (const c10::Stream& stream : streams_) {
    order_after(current_stream(stream.device()), stream);
  }
}

void DistContext::close(const std::string& reason) noexcept {
  is_steady_ = false;
  is_closed_ = true;
  stop_watchdog();
  if (gpu_transport_) {
    gpu_transport_->close(reason);
  }
  group_.close(reason);
}

}  // namespace detddp::detail
