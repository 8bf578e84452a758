#include "reduce/exchange.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "device/accelerator.h"
#include "device/streams.h"
#include "reduce/device_sum.h"

namespace detddp::detail {
namespace {

std::byte* room(at::Tensor& buffer, c10::Device device, std::int64_t size) {
  if (!buffer.defined() || buffer.numel() < size) {
    buffer = at::empty({std::max<std::int64_t>(size, 1)}, at::device(device).dtype(at::kByte));
  }
  return static_cast<std::byte*>(buffer.data_ptr());
}

std::vector<Range> number_endpoints(Communicator& communicator,
                                    const std::vector<c10::Device>& devices) {
  const std::vector<std::string> counts =
      devices.front().is_cpu() ? std::vector<std::string>(communicator.processes(), "1")
                               : communicator.all_gather({"Job"}, std::to_string(devices.size()));
  std::vector<Range> numbers;
  for (const std::string& count : counts) {
    const std::int64_t first = numbers.empty() ? 0 : numbers.back().end;
    numbers.push_back({first, first + std::stoll(count)});
  }
  return numbers;
}

Topology split_over_endpoints(const Topology& processes, const std::vector<Range>& endpoints_of) {
  std::vector<Range> ranks;
  for (std::int64_t process = 0; process < processes.size(); ++process) {
    for (std::int64_t index = 0; index < endpoints_of[process].size(); ++index) {
      ranks.push_back(processes.ranks(process).part(index, endpoints_of[process].size()));
    }
  }
  return Topology(std::move(ranks));
}

}  // namespace

// One endpoint's part in one bucket.
struct Exchange::Share {
  Number number;
  std::span<Piece> pieces;
  std::int64_t count;
  // The endpoint's number in the job, and in this process.
  std::int64_t self;
  std::int64_t local;
  c10::Device device;
  Schedule schedule;

  // The whole bucket as one run, for each own subtree and for the total.
  std::vector<const std::byte*> subtrees;
  std::byte* total = nullptr;
  // For each of the job's subtrees: its values of this endpoint's slice.
  std::vector<Operand> operands;

  std::int64_t bytes(std::int64_t numbers) const { return numbers * size_of(number); }

  template <typename Byte>
  std::span<Byte> cut(Byte* run, Range range) const {
    return {run + bytes(range.begin), run + bytes(range.end)};
  }

  void unpack() const {
    const std::byte* next = total;
    for (const Piece& piece : pieces) {
      if (pieces.size() > 1 && piece.present) {
        copy_on(device, number, next, piece.count, piece.totals[local]);
      }
      next += bytes(piece.count);
    }
  }
};

Exchange::Exchange(Communicator& communicator, Topology processes,
                   const std::vector<c10::Device>& devices, std::chrono::milliseconds timeout)
    : communicator_(&communicator),
      processes_(std::move(processes)),
      endpoints_of_(number_endpoints(communicator, devices)),
      all_(split_over_endpoints(processes_, endpoints_of_)),
      scratch_(devices.size()) {
  const Range own = endpoints_of_[communicator.process()];
  for (std::int64_t endpoint = 0; endpoint < all_.size(); ++endpoint) {
    const std::vector<Range>& subtrees = all_.subtrees(endpoint);
    first_subtree_.push_back(first_subtree_.back() + std::ssize(subtrees));
    if (own.contains(endpoint)) {
      const std::int64_t first = std::ssize(own_subtrees_);
      own_subtrees_.insert(own_subtrees_.end(), subtrees.begin(), subtrees.end());
      endpoints_.push_back({devices[endpoint - own.begin],
                            all_.ranks(endpoint),
                            {first, std::ssize(own_subtrees_)}});
    }
  }
  if (!devices.front().is_cpu() && !alone()) {
    nccl_ = std::make_unique<NcclTransport>(accelerator()->nccl(), communicator, devices, own.begin,
                                            all_.size(), timeout);
  }
}

const Endpoint& Exchange::endpoint_of(std::int64_t rank) const {
  return endpoints_.at(all_.owner_of(rank) - endpoints_of_[communicator_->process()].begin);
}

void Exchange::sum(Number number, std::span<Piece> pieces) {
  std::optional<c10::MultiStreamGuard> on_side_streams;
  if (nccl_) {
    for (const c10::Stream& stream : nccl_->streams()) {
      order_after(stream, current_stream(stream.device()));
    }
    on_side_streams.emplace(nccl_->streams());
  }

  std::int64_t count = 0;
  for (const Piece& piece : pieces) {
    count += piece.count;
  }
  std::vector<Share> shares;
  std::vector<Transfers> transfers;
  for (std::int64_t local = 0; local < std::ssize(endpoints_); ++local) {
    const std::int64_t self = endpoints_of_[communicator_->process()].begin + local;
    shares.push_back({number, pieces, count, self, local, endpoints_[local].device,
                      Schedule(all_, self, count)});
    pack(shares.back());
    transfers.push_back(scatter(shares.back()));
  }
  move(std::exchange(transfers, {}), exchange_of_flags(pieces));

  for (Share& share : shares) {
    finish_slice(share);
    transfers.push_back(gather(share));
  }
  if (std::ranges::any_of(pieces, &Piece::present)) {
    move(std::move(transfers), {});
    std::ranges::for_each(shares, &Share::unpack);
  }
}

// A process that went on could end the job while its last bytes are still on their way.
void Exchange::finish() {
  if (nccl_) {
    nccl_->wait();
    communicator_->agree({"the end of a sum"});
  }
}

void Exchange::close(const std::string& reason) noexcept {
  if (nccl_) {
    nccl_->abort(reason);
  }
  communicator_->close(reason);
}

// The flags stay on the hosts, which need them to queue the sums.
Transfers Exchange::exchange_of_flags(std::span<const Piece> pieces) {
  present_.resize(first_subtree_.back() * pieces.size());
  const auto flags_of = [&](std::int64_t process) {
    const Range endpoints = endpoints_of_[process];
    return std::span(present_)
        .first(first_subtree_[endpoints.end] * pieces.size())
        .subspan(first_subtree_[endpoints.begin] * pieces.size());
  };
  const auto own = flags_of(communicator_->process());
  for (std::size_t flag = 0; flag < own.size(); ++flag) {
    own[flag] = pieces[flag % pieces.size()].subtrees[flag / pieces.size()] != nullptr ? 1 : 0;
  }
  Transfers transfers;
  for (std::int64_t peer = 0; peer < processes_.size(); ++peer) {
    if (peer != communicator_->process()) {
      transfers.sends.push_back({peer, std::as_bytes(own)});
      transfers.receives.push_back({peer, std::as_writable_bytes(flags_of(peer))});
    }
  }
  return transfers;
}

// A single piece travels from where it lies. A missing value travels as stale bytes of an earlier
// bucket, since the receiver has fixed its length before it can know.
void Exchange::pack(Share& share) {
  const Range own = endpoints_[share.local].subtrees;
  at::Tensor& packed = scratch_[share.local].packed;
  if (share.pieces.size() == 1) {
    const Piece& only = share.pieces.front();
    share.total = only.totals[share.local];
    for (const std::byte* values : std::span(only.subtrees).subspan(own.begin, own.size())) {
      share.subtrees.push_back(
          values != nullptr ? values : room(packed, share.device, share.bytes(share.count)));
    }
    return;
  }
  share.total = room(packed, share.device, own.size() * share.bytes(share.count));
  std::byte* next = share.total;
  for (std::int64_t subtree = own.begin; subtree < own.end; ++subtree) {
    share.subtrees.push_back(next);
    for (const Piece& piece : share.pieces) {
      if (piece.subtrees[subtree] != nullptr) {
        copy_on(share.device, share.number, piece.subtrees[subtree], piece.count, next);
      }
      next += share.bytes(piece.count);
    }
  }
}

Transfers Exchange::scatter(Share& share) {
  const Schedule& schedule = share.schedule;
  share.operands.resize(first_subtree_.back());
  const auto set_operand = [&](std::int64_t endpoint, std::size_t subtree,
                               const std::byte* values) {
    share.operands[first_subtree_[endpoint] + subtree] = {all_.subtrees(endpoint)[subtree].begin,
                                                          values};
  };
  for (std::size_t subtree = 0; subtree < share.subtrees.size(); ++subtree) {
    set_operand(share.self, subtree, share.cut(share.subtrees[subtree], schedule.own_slice).data());
  }

  Transfers transfers;
  for (const SliceTransfer& send : schedule.sends) {
    transfers.sends.push_back({send.peer, share.cut(share.subtrees[send.subtree], send.slice)});
  }
  const std::int64_t slice_bytes = share.bytes(schedule.own_slice.size());
  std::byte* next = room(scratch_[share.local].received, share.device,
                         std::ssize(schedule.receives) * slice_bytes);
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
  for (std::size_t index = 0; index < share.pieces.size(); ++index) {
    Piece& piece = share.pieces[index];
    const Range shared{std::clamp(start, slice.begin, slice.end),
                       std::clamp(start + piece.count, slice.begin, slice.end)};
    start += piece.count;

    operands.clear();
    for (std::size_t subtree = 0; subtree < share.operands.size(); ++subtree) {
      if (present_[(subtree * share.pieces.size()) + index] != 0) {
        const auto [rank, values] = share.operands[subtree];
        operands.push_back({rank, values + share.bytes(shared.begin - slice.begin)});
      }
    }
    piece.present = !operands.empty();
    if (piece.present) {
      sum_on(share.device, share.number, operands, shared.size(),
             share.cut(share.total, shared).data());
    }
  }
}

Transfers Exchange::gather(const Share& share) const {
  Transfers transfers;
  for (std::int64_t peer = 0; peer < all_.size(); ++peer) {
    if (peer != share.self) {
      transfers.sends.push_back({peer, share.cut(share.total, share.schedule.own_slice)});
      transfers.receives.push_back({peer, share.cut(share.total, share.schedule.slices[peer])});
    }
  }
  return transfers;
}

void Exchange::move(std::vector<Transfers> by_endpoint, Transfers on_host) {
  if (!nccl_) {
    std::ranges::copy(by_endpoint.front().sends, std::back_inserter(on_host.sends));
    std::ranges::copy(by_endpoint.front().receives, std::back_inserter(on_host.receives));
  }
  // The hosts go first, since they learn at once that a process has gone.
  communicator_->exchange(std::move(on_host.sends), std::move(on_host.receives));
  if (nccl_) {
    nccl_->exchange(by_endpoint);
  }
}

}  // namespace detddp::detail
