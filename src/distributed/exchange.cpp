#include "distributed/exchange.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "device/accelerator.h"
#include "device/streams.h"
#include "device/sum.h"

namespace detddp::detail {
namespace {

std::byte* room(at::Tensor& buffer, c10::Device device, std::int64_t size) {
  if (!buffer.defined() || buffer.numel() < size) {
    buffer = at::empty({std::max<std::int64_t>(size, 1)}, at::device(device).dtype(at::kByte));
  }
  return static_cast<std::byte*>(buffer.data_ptr());
}

}  // namespace

// This process's part in one bucket.
struct Exchange::Share {
  SumType number;
  std::span<BucketView> views;
  std::int64_t count;
  c10::Device device;
  Schedule schedule;

  // The whole bucket as one run, for each own subtree and for the total.
  std::vector<const std::byte*> subtrees;
  std::byte* total = nullptr;
  // For each of the job's subtrees: its values of this process's slice.
  std::vector<Operand> operands;

  std::int64_t bytes(std::int64_t numbers) const { return numbers * size_of(number); }

  template <typename Byte>
  std::span<Byte> cut(Byte* run, Range range) const {
    return {run + bytes(range.begin), run + bytes(range.end)};
  }

  void unpack() const {
    const std::byte* next = total;
    for (const BucketView& view : views) {
      if (views.size() > 1 && view.present) {
        copy_on(device, number, next, view.count, view.total);
      }
      next += bytes(view.count);
    }
  }
};

Exchange::Exchange(ProcessGroup& group, Topology processes, const std::vector<c10::Device>& devices,
                   std::chrono::milliseconds timeout)
    : group_(&group), processes_(std::move(processes)) {
  for (std::int64_t process = 0; process < processes_.size(); ++process) {
    first_subtree_.push_back(first_subtree_.back() + std::ssize(processes_.subtrees(process)));
  }
  const Range ranks = processes_.ranks(group.process());
  for (const c10::Device& each : devices) {
    local_devices_.push_back({each, ranks.part(std::ssize(local_devices_), std::ssize(devices))});
  }
  if (device().is_cpu() || alone()) {
    return;
  }
  std::ranges::transform(devices, std::back_inserter(streams_), side_stream);
  if (!group.alone()) {
    nccl_ =
        std::make_unique<NcclTransport>(accelerator()->nccl(), group, streams_.front(), timeout);
  }
}

const LocalDevice& Exchange::local_device_of(std::int64_t rank) const {
  return *std::ranges::partition_point(
      local_devices_, [&](const LocalDevice& endpoint) { return endpoint.ranks.end <= rank; });
}

void Exchange::sum(SumType number, std::span<BucketView> views) {
  c10::OptionalStreamGuard on_side_stream;
  if (nccl_) {
    order_after(streams_.front(), current_stream(device()));
    on_side_stream.reset_stream(streams_.front());
  }

  std::int64_t count = 0;
  for (const BucketView& view : views) {
    count += view.count;
  }
  Share share{number, views, count, device(), Schedule(processes_, group_->process(), count)};
  pack(share);
  move(scatter(share), exchange_of_flags(views));
  finish_slice(share);
  if (std::ranges::any_of(views, &BucketView::present)) {
    move(gather(share), {});
    share.unpack();
  }
}

void Exchange::finish() {
  join_streams();
  // A process that went on could end the job while its last bytes are still on their way.
  if (nccl_) {
    nccl_->synchronize();
    group_->agree({"the end of a sum"});
  }
}

// On every GPU, since the values that a stream still reads may be the caller's to overwrite.
void Exchange::join_streams() const {
  for (const c10::Stream& stream : streams_) {
    order_after(current_stream(stream.device()), stream);
  }
}

void Exchange::close(const std::string& reason) noexcept {
  if (nccl_) {
    nccl_->close(reason);
  }
  group_->close(reason);
}

// The flags stay on the hosts, which need them to queue the sums.
Transfers Exchange::exchange_of_flags(std::span<const BucketView> views) {
  present_.resize(first_subtree_.back() * views.size());
  const auto flags_of = [&](std::int64_t process) {
    return std::span(present_)
        .first(first_subtree_[process + 1] * views.size())
        .subspan(first_subtree_[process] * views.size());
  };
  const auto own = flags_of(group_->process());
  for (std::size_t flag = 0; flag < own.size(); ++flag) {
    own[flag] = views[flag % views.size()].subtrees[flag / views.size()] != nullptr ? 1 : 0;
  }
  Transfers transfers;
  for (std::int64_t peer = 0; peer < processes_.size(); ++peer) {
    if (peer != group_->process()) {
      transfers.sends.push_back({peer, std::as_bytes(own)});
      transfers.receives.push_back({peer, std::as_writable_bytes(flags_of(peer))});
    }
  }
  return transfers;
}

// A single view travels from where it lies. A missing value travels as stale bytes of an earlier
// bucket, since the receiver has fixed its length before it can know.
void Exchange::pack(Share& share) {
  if (share.views.size() == 1) {
    const BucketView& only = share.views.front();
    share.total = only.total;
    for (const std::byte* values : only.subtrees) {
      share.subtrees.push_back(
          values != nullptr ? values : room(packed_, share.device, share.bytes(share.count)));
    }
    return;
  }
  const std::int64_t subtrees = std::ssize(own_subtrees());
  share.total = room(packed_, share.device, subtrees * share.bytes(share.count));
  std::byte* next = share.total;
  for (std::int64_t subtree = 0; subtree < subtrees; ++subtree) {
    share.subtrees.push_back(next);
    for (const BucketView& view : share.views) {
      if (view.subtrees[subtree] != nullptr) {
        copy_on(share.device, share.number, view.subtrees[subtree], view.count, next);
      }
      next += share.bytes(view.count);
    }
  }
}

Transfers Exchange::scatter(Share& share) {
  const Schedule& schedule = share.schedule;
  share.operands.resize(first_subtree_.back());
  const auto set_operand = [&](std::int64_t process, std::size_t subtree, const std::byte* values) {
    share.operands[first_subtree_[process] + subtree] = {
        processes_.subtrees(process)[subtree].begin, values};
  };
  for (std::size_t subtree = 0; subtree < share.subtrees.size(); ++subtree) {
    set_operand(group_->process(), subtree,
                share.cut(share.subtrees[subtree], schedule.own_slice).data());
  }

  Transfers transfers;
  for (const SliceTransfer& send : schedule.sends) {
    transfers.sends.push_back({send.peer, share.cut(share.subtrees[send.subtree], send.slice)});
  }
  const std::int64_t slice_bytes = share.bytes(schedule.own_slice.size());
  std::byte* next = room(received_, share.device, std::ssize(schedule.receives) * slice_bytes);
  for (const SliceTransfer& receive : schedule.receives) {
    transfers.receives.push_back({receive.peer, {next, next + slice_bytes}});
    set_operand(receive.peer, receive.subtree, next);
    next += slice_bytes;
  }
  return transfers;
}

void Exchange::finish_slice(Share& share) const {
  const Range slice = share.schedule.own_slice;
  std::vector<Operand> operands;
  std::int64_t start = 0;
  for (std::size_t index = 0; index < share.views.size(); ++index) {
    BucketView& view = share.views[index];
    const Range shared{std::clamp(start, slice.begin, slice.end),
                       std::clamp(start + view.count, slice.begin, slice.end)};
    start += view.count;

    operands.clear();
    for (std::size_t subtree = 0; subtree < share.operands.size(); ++subtree) {
      if (present_[(subtree * share.views.size()) + index] != 0) {
        const auto [rank, values] = share.operands[subtree];
        operands.push_back({rank, values + share.bytes(shared.begin - slice.begin)});
      }
    }
    view.present = !operands.empty();
    if (view.present) {
      sum_on(share.device, share.number, operands, shared.size(),
             share.cut(share.total, shared).data());
    }
  }
}

Transfers Exchange::gather(const Share& share) const {
  Transfers transfers;
  for (std::int64_t peer = 0; peer < processes_.size(); ++peer) {
    if (peer != group_->process()) {
      transfers.sends.push_back({peer, share.cut(share.total, share.schedule.own_slice)});
      transfers.receives.push_back({peer, share.cut(share.total, share.schedule.slices[peer])});
    }
  }
  return transfers;
}

void Exchange::move(const Transfers& on_device, Transfers on_host) {
  if (!nccl_) {
    std::ranges::copy(on_device.sends, std::back_inserter(on_host.sends));
    std::ranges::copy(on_device.receives, std::back_inserter(on_host.receives));
  }
  // The hosts go first, since they learn at once that a process has gone.
  group_->transport().exchange(std::move(on_host));
  if (nccl_) {
    nccl_->exchange(on_device);
  }
}

}  // namespace detddp::detail
