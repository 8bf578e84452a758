#include "reduce/exchange.h"

#include <algorithm>
#include <utility>

namespace detddp::detail {
namespace {

std::byte* room(std::vector<std::byte>& buffer, std::size_t size) {
  buffer.resize(std::max(buffer.size(), size));
  return buffer.data();
}

}  // namespace

Schedule::Schedule(const Topology& topology, std::int64_t process, std::int64_t count)
    : own_slice(Range{0, count}.part(process, topology.processes())) {
  for (std::int64_t peer = 0; peer < topology.processes(); ++peer) {
    slices.push_back(Range{0, count}.part(peer, topology.processes()));
    if (peer == process) {
      continue;
    }
    for (std::size_t subtree = 0; subtree < topology.subtrees(process).size(); ++subtree) {
      sends.push_back({peer, subtree, slices.back()});
    }
    for (std::size_t subtree = 0; subtree < topology.subtrees(peer).size(); ++subtree) {
      receives.push_back({peer, subtree, own_slice});
    }
  }
}

std::int64_t Schedule::numbers_sent() const {
  std::int64_t numbers = own_slice.size() * (std::ssize(slices) - 1);
  for (const SliceTransfer& send : sends) {
    numbers += send.slice.size();
  }
  return numbers;
}

struct Exchange::Bucket {
  Number number;
  std::span<Piece> pieces;
  std::int64_t count;
  Schedule schedule;

  // The whole bucket as one run, for each own subtree and for the total.
  std::vector<const std::byte*> subtrees;
  std::byte* total = nullptr;
  // By process: its subtrees' values of this process's slice, and a flag for each subtree and
  // piece.
  std::vector<std::vector<const std::byte*>> operands;
  std::vector<std::vector<std::uint8_t>> present;

  std::size_t bytes(std::int64_t numbers) const { return numbers * size_of(number); }

  template <typename Byte>
  std::span<Byte> cut(Byte* run, Range range) const {
    return {run + bytes(range.begin), bytes(range.size())};
  }
};

Exchange::Exchange(Communicator& communicator, Topology topology)
    : communicator_(&communicator), topology_(std::move(topology)) {}

void Exchange::sum(Number number, std::span<Piece> pieces) {
  std::int64_t count = 0;
  for (const Piece& piece : pieces) {
    count += piece.count;
  }
  Bucket bucket{number, pieces, count, Schedule(topology_, communicator_->process(), count)};
  pack(bucket);
  scatter(bucket);
  finish_slice(bucket);
  gather(bucket);
}

// A single piece travels from where it lies. A missing value travels as stale bytes of an earlier
// bucket, since the receiver has fixed its length before it can know.
void Exchange::pack(Bucket& bucket) {
  const Piece& first = bucket.pieces.front();
  if (bucket.pieces.size() == 1) {
    bucket.total = first.total;
    for (const std::byte* values : first.subtrees) {
      bucket.subtrees.push_back(values != nullptr ? values
                                                  : room(packed_, bucket.bytes(bucket.count)));
    }
    return;
  }
  bucket.total = room(packed_, own_subtrees().size() * bucket.bytes(bucket.count));
  std::byte* next = bucket.total;
  for (std::size_t subtree = 0; subtree < own_subtrees().size(); ++subtree) {
    bucket.subtrees.push_back(next);
    for (const Piece& piece : bucket.pieces) {
      if (piece.subtrees[subtree] != nullptr) {
        std::copy_n(piece.subtrees[subtree], bucket.bytes(piece.count), next);
      }
      next += bucket.bytes(piece.count);
    }
  }
}

void Exchange::scatter(Bucket& bucket) {
  const std::int64_t self = communicator_->process();
  const Schedule& schedule = bucket.schedule;
  bucket.operands.resize(topology_.processes());
  bucket.present.resize(topology_.processes());
  for (std::size_t subtree = 0; subtree < own_subtrees().size(); ++subtree) {
    bucket.operands[self].push_back(
        bucket.cut(bucket.subtrees[subtree], schedule.own_slice).data());
    for (const Piece& piece : bucket.pieces) {
      bucket.present[self].push_back(piece.subtrees[subtree] != nullptr ? 1 : 0);
    }
  }

  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (std::int64_t peer = 0; peer < topology_.processes(); ++peer) {
    if (peer != self) {
      bucket.present[peer].resize(topology_.subtrees(peer).size() * bucket.pieces.size());
      sends.push_back({peer, std::as_bytes(std::span(bucket.present[self]))});
      receives.push_back({peer, std::as_writable_bytes(std::span(bucket.present[peer]))});
    }
  }
  for (const SliceTransfer& send : schedule.sends) {
    sends.push_back({send.peer, bucket.cut(bucket.subtrees[send.subtree], send.slice)});
  }
  const std::size_t slice_bytes = bucket.bytes(schedule.own_slice.size());
  std::byte* next = room(received_, schedule.receives.size() * slice_bytes);
  for (const SliceTransfer& receive : schedule.receives) {
    receives.push_back({receive.peer, {next, slice_bytes}});
    bucket.operands[receive.peer].push_back(next);
    next += slice_bytes;
  }
  communicator_->exchange(std::move(sends), std::move(receives));
}

void Exchange::finish_slice(Bucket& bucket) const {
  const Range slice = bucket.schedule.own_slice;
  std::vector<Operand> operands;
  std::int64_t start = 0;
  for (std::size_t index = 0; index < bucket.pieces.size(); ++index) {
    Piece& piece = bucket.pieces[index];
    const Range shared{std::clamp(start, slice.begin, slice.end),
                       std::clamp(start + piece.count, slice.begin, slice.end)};
    start += piece.count;

    operands.clear();
    for (std::int64_t process = 0; process < topology_.processes(); ++process) {
      const std::vector<Range>& subtrees = topology_.subtrees(process);
      for (std::size_t subtree = 0; subtree < subtrees.size(); ++subtree) {
        if (bucket.present[process][(subtree * bucket.pieces.size()) + index] != 0) {
          operands.push_back(
              {subtrees[subtree].begin,
               bucket.operands[process][subtree] + bucket.bytes(shared.begin - slice.begin)});
        }
      }
    }
    piece.present = !operands.empty();
    if (piece.present) {
      sum_in_order(bucket.number, operands, shared.size(), bucket.cut(bucket.total, shared).data());
    }
  }
}

void Exchange::gather(const Bucket& bucket) {
  if (std::ranges::none_of(bucket.pieces, &Piece::present)) {
    return;
  }
  std::vector<Send> sends;
  std::vector<Receive> receives;
  for (std::int64_t peer = 0; peer < topology_.processes(); ++peer) {
    if (peer != communicator_->process()) {
      sends.push_back({peer, bucket.cut(bucket.total, bucket.schedule.own_slice)});
      receives.push_back({peer, bucket.cut(bucket.total, bucket.schedule.slices[peer])});
    }
  }
  communicator_->exchange(std::move(sends), std::move(receives));

  if (bucket.pieces.size() > 1) {
    const std::byte* next = bucket.total;
    for (const Piece& piece : bucket.pieces) {
      std::copy_n(next, bucket.bytes(piece.count), piece.total);
      next += bucket.bytes(piece.count);
    }
  }
}

}  // namespace detddp::detail
