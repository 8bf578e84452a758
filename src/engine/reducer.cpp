#include "engine/reducer.h"

#include <algorithm>
#include <utility>

#include "device/sum.h"
#include "engine/peer_sum.h"
#include "support/error.h"

namespace detddp::detail {

Reduction::Reduction(const BucketPlan& plan, Exchange& exchange, std::span<const Range> slots)
    : plan_(&plan), exchange_(&exchange), sums_(plan.summands.size()) {
  for (Sum& sum : sums_) {
    sum.slots.reserve(slots.size());
    for (const Range& ranks : slots) {
      sum.slots.emplace_back(ranks.begin, exchange.topology().replicas());
    }
    sum.closed.resize(slots.size());
    sum.open_slots = slots.size();
  }
  for (const Bucket& bucket : plan.buckets) {
    progress_.push_back({.open_segments = bucket.segments.size()});
  }
}

void Reduction::add(std::size_t slot, std::size_t summand, std::int64_t rank, at::Tensor value) {
  const Summand& form = plan_->summands[summand];
  sums_[summand].slots[slot].push(rank, form.conform(std::move(value)),
                                  [&](at::Tensor left, at::Tensor right) {
                                    return form.add(std::move(left), std::move(right));
                                  });
}

// Returns whether that made a bucket ready.
bool Reduction::close_locked(std::size_t slot, std::size_t summand) {
  Sum& sum = sums_[summand];
  if (sum.closed[slot]) {
    return false;
  }
  sum.closed[slot] = true;
  bool ready = false;
  if (--sum.open_slots == 0) {
    for (const std::size_t bucket : plan_->buckets_of[summand]) {
      ready |= --progress_[bucket].open_segments == 0;
    }
  }
  return ready;
}

void Reduction::close(std::size_t slot, std::size_t summand) {
  const std::scoped_lock lock(mutex_);
  if (close_locked(slot, summand)) {
    changed_.notify_all();
  }
}

void Reduction::close(std::size_t slot) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t summand = 0; summand < sums_.size(); ++summand) {
    close_locked(slot, summand);
  }
  changed_.notify_all();
}

// Sorts the slots' partials into the process's subtrees, and finds memory for each sum.
void Reduction::place(std::size_t summand) {
  Sum& sum = sums_[summand];
  const Summand& form = plan_->summands[summand];
  const std::vector<Range>& subtrees = exchange_->own_subtrees();
  sum.subtrees.resize(subtrees.size());
  std::size_t index = 0;
  for (PartialSums<at::Tensor>& slot : sum.slots) {
    for (Partial<at::Tensor>& partial : slot.partials()) {
      while (!subtrees[index].contains(partial.rank)) {
        ++index;
      }
      sum.subtrees[index].partials.push_back(std::move(partial));
    }
  }

  for (Subtree& subtree : sum.subtrees) {
    std::vector<Partial<at::Tensor>>& partials = subtree.partials;
    if (exchange_->endpoints().size() > 1 && !partials.empty()) {
      partials.front().value = sum_over_peers(form, partials, exchange_->streams());
      partials.resize(1);
    }
    const auto reusable = std::ranges::find_if(partials, is_writable, &Partial<at::Tensor>::value);
    if (reusable != partials.end()) {
      sum.total = subtree.sum = reusable->value;
    } else if (partials.size() == 1) {
      subtree.sum = partials.front().value;
    } else if (!partials.empty()) {
      sum.total = subtree.sum = form.allocate(exchange_->device());
    }
  }
  if (exchange_->process_group().alone()) {
    sum.total = sum.subtrees.front().sum;
    sum.present = sum.total.defined();
  } else if (!sum.total.defined()) {
    sum.total = form.allocate(exchange_->device());
  }
}

void Reduction::sum_subtrees(const Bucket& bucket) {
  std::vector<Operand> operands;
  for (const Segment& segment : bucket.segments) {
    const std::int64_t offset = segment.numbers.begin * size_of(bucket.number);
    for (const Subtree& subtree : sums_[segment.summand].subtrees) {
      if (subtree.partials.size() < 2) {
        continue;
      }
      operands.clear();
      for (const Partial<at::Tensor>& partial : subtree.partials) {
        operands.push_back({partial.rank, bytes_of(partial.value) + offset});
      }
      sum_on(subtree.sum.device(), bucket.number, operands, segment.numbers.size(),
             bytes_of(subtree.sum) + offset);
    }
  }
}

void Reduction::sum_next_bucket(std::unique_lock<std::mutex>& lock) {
  const std::size_t index = next_bucket_++;
  const Bucket& bucket = plan_->buckets[index];
  changed_.wait(lock, [&] { return progress_[index].open_segments == 0; });
  try {
    if (!error_) {
      for (const Segment& segment : bucket.segments) {
        if (sums_[segment.summand].subtrees.empty()) {
          place(segment.summand);
        }
      }
      lock.unlock();
      sum_subtrees(bucket);
      lock.lock();
    }
  } catch (...) {
    if (!lock.owns_lock()) {
      lock.lock();
    }
    error_ = std::current_exception();
  }
  progress_[index].summed = true;
  changed_.notify_all();
}

void Reduction::sum_locally() {
  std::unique_lock lock(mutex_);
  while (next_bucket_ < progress_.size()) {
    sum_next_bucket(lock);
  }
}

void Reduction::exchange(const Bucket& bucket) {
  // An empty tensor has no address, and a null one would mean that it is missing.
  static std::byte nothing{};
  std::vector<Piece> pieces;
  for (const Segment& segment : bucket.segments) {
    const auto start = [&](const at::Tensor& tensor) {
      return segment.numbers.empty()
                 ? &nothing
                 : bytes_of(tensor) + (segment.numbers.begin * size_of(bucket.number));
    };
    const Sum& sum = sums_[segment.summand];
    Piece& piece = pieces.emplace_back(segment.numbers.size());
    piece.total = start(sum.total);
    for (const Subtree& subtree : sum.subtrees) {
      piece.subtrees.push_back(subtree.sum.defined() ? start(subtree.sum) : nullptr);
    }
  }
  exchange_->sum(bucket.number, pieces);
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    sums_[bucket.segments[index].summand].present = pieces[index].present;
  }
}

void Reduction::sum_across_processes() {
  try {
    for (std::size_t index = 0; index < progress_.size(); ++index) {
      std::unique_lock lock(mutex_);
      if (next_bucket_ == index) {
        sum_next_bucket(lock);
      }
      changed_.wait(lock, [&] { return progress_[index].summed; });
      if (error_) {
        std::rethrow_exception(error_);
      }
      lock.unlock();
      if (!exchange_->process_group().alone()) {
        exchange(plan_->buckets[index]);
      }
    }
    if (!progress_.empty()) {
      exchange_->finish();
    }
  } catch (...) {
    // The others are in the middle of this sum, and no later call could line up with them.
    exchange_->close(concat("process ", exchange_->process_group().process(),
                            " failed in a sum: ", describe(std::current_exception())));
    // The totals are about to be freed, and kernels that write them may still be queued.
    exchange_->join_streams();
    throw;
  }
}

at::Tensor Reduction::take(std::size_t summand) {
  Sum& sum = sums_[summand];
  sum.subtrees.clear();
  return sum.present ? plan_->summands[summand].own(std::move(sum.total)) : at::Tensor();
}

}  // namespace detddp::detail
