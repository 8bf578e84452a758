#include "engine/reducer.h"

#include <algorithm>
#include <utility>

#include "device/sum.h"
#include "engine/peer_sum.h"
#include "support/error.h"

namespace detddp::detail {

Reducer::Reducer(const BucketPlan& plan, DistContext& dist, std::span<const Range> workers)
    : plan_(&plan), dist_(&dist), sums_(plan.specs.size()) {
  for (Sum& sum : sums_) {
    sum.workers.reserve(workers.size());
    for (const Range& ranks : workers) {
      sum.workers.emplace_back(ranks.begin, dist.topology().replicas());
    }
    sum.closed.resize(workers.size());
    sum.open_workers = workers.size();
  }
  for (const Bucket& bucket : plan.buckets) {
    progress_.push_back({.open_segments = bucket.segments.size()});
  }
}

void Reducer::add(std::size_t worker, std::size_t tensor, std::int64_t rank, at::Tensor value) {
  const TensorSpec& form = plan_->specs[tensor];
  sums_[tensor].workers[worker].push(rank, form.conform(std::move(value)),
                                     [&](at::Tensor left, at::Tensor right) {
                                       return form.add(std::move(left), std::move(right));
                                     });
}

// Returns whether that made a bucket ready.
bool Reducer::close_locked(std::size_t worker, std::size_t tensor) {
  Sum& sum = sums_[tensor];
  if (sum.closed[worker]) {
    return false;
  }
  sum.closed[worker] = true;
  bool ready = false;
  if (--sum.open_workers == 0) {
    for (const std::size_t bucket : plan_->buckets_of[tensor]) {
      ready |= --progress_[bucket].open_segments == 0;
    }
  }
  return ready;
}

void Reducer::close(std::size_t worker, std::size_t tensor) {
  const std::scoped_lock lock(mutex_);
  if (close_locked(worker, tensor)) {
    changed_.notify_all();
  }
}

void Reducer::close(std::size_t worker) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t tensor = 0; tensor < sums_.size(); ++tensor) {
    close_locked(worker, tensor);
  }
  changed_.notify_all();
}

// Sorts the workers' partials into the process's subtrees, and finds memory for each sum.
void Reducer::place(std::size_t tensor) {
  Sum& sum = sums_[tensor];
  const TensorSpec& form = plan_->specs[tensor];
  const std::vector<Range>& subtrees = dist_->own_subtrees();
  sum.subtrees.resize(subtrees.size());
  std::size_t index = 0;
  for (PartialSums<at::Tensor>& worker : sum.workers) {
    for (Partial<at::Tensor>& partial : worker.partials()) {
      while (!subtrees[index].contains(partial.rank)) {
        ++index;
      }
      sum.subtrees[index].partials.push_back(std::move(partial));
    }
  }

  for (Subtree& subtree : sum.subtrees) {
    std::vector<Partial<at::Tensor>>& partials = subtree.partials;
    if (dist_->devices().size() > 1 && !partials.empty()) {
      partials.front().value = sum_over_peers(form, partials, dist_->streams());
      partials.resize(1);
    }
    const auto reusable = std::ranges::find_if(partials, is_writable, &Partial<at::Tensor>::value);
    if (reusable != partials.end()) {
      sum.total = subtree.sum = reusable->value;
    } else if (partials.size() == 1) {
      subtree.sum = partials.front().value;
    } else if (!partials.empty()) {
      sum.total = subtree.sum = form.allocate(dist_->device());
    }
  }
  if (dist_->process_group().alone()) {
    sum.total = sum.subtrees.front().sum;
    sum.present = sum.total.defined();
  } else if (!sum.total.defined()) {
    sum.total = form.allocate(dist_->device());
  }
}

void Reducer::sum_subtrees(const Bucket& bucket) {
  std::vector<Operand> operands;
  for (const Segment& segment : bucket.segments) {
    const std::int64_t offset = segment.elements.begin * size_of(bucket.type);
    for (const Subtree& subtree : sums_[segment.tensor].subtrees) {
      if (subtree.partials.size() < 2) {
        continue;
      }
      operands.clear();
      for (const Partial<at::Tensor>& partial : subtree.partials) {
        operands.push_back({partial.rank, bytes_of(partial.value) + offset});
      }
      sum_on(subtree.sum.device(), bucket.type, operands, segment.elements.size(),
             bytes_of(subtree.sum) + offset);
    }
  }
}

void Reducer::sum_next_bucket(std::unique_lock<std::mutex>& lock) {
  const std::size_t index = next_bucket_++;
  const Bucket& bucket = plan_->buckets[index];
  changed_.wait(lock, [&] { return progress_[index].open_segments == 0; });
  try {
    if (!error_) {
      for (const Segment& segment : bucket.segments) {
        if (sums_[segment.tensor].subtrees.empty()) {
          place(segment.tensor);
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

void Reducer::sum_locally() {
  std::unique_lock lock(mutex_);
  while (next_bucket_ < progress_.size()) {
    sum_next_bucket(lock);
  }
}

void Reducer::all_reduce_bucket(const Bucket& bucket) {
  // An empty tensor has no address, and a null one would mean that it is missing.
  static std::byte nothing{};
  std::vector<BucketView> views;
  for (const Segment& segment : bucket.segments) {
    const auto start = [&](const at::Tensor& values) {
      return segment.elements.empty()
                 ? &nothing
                 : bytes_of(values) + (segment.elements.begin * size_of(bucket.type));
    };
    const Sum& sum = sums_[segment.tensor];
    BucketView& view = views.emplace_back(segment.elements.size());
    view.total = start(sum.total);
    for (const Subtree& subtree : sum.subtrees) {
      view.subtrees.push_back(subtree.sum.defined() ? start(subtree.sum) : nullptr);
    }
  }
  dist_->all_reduce(bucket.type, views);
  for (std::size_t index = 0; index < views.size(); ++index) {
    sums_[bucket.segments[index].tensor].present = views[index].present;
  }
}

void Reducer::sum_across_processes() {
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
      if (!dist_->process_group().alone()) {
        all_reduce_bucket(plan_->buckets[index]);
      }
    }
    if (!progress_.empty()) {
      dist_->synchronize();
    }
  } catch (...) {
    // The others are in the middle of this sum, and no later call could line up with them.
    dist_->close(concat("process ", dist_->process_group().process(),
                        " failed in a sum: ", describe(std::current_exception())));
    // The totals are about to be freed, and kernels that write them may still be queued.
    dist_->join_streams();
    throw;
  }
}

at::Tensor Reducer::take(std::size_t tensor) {
  Sum& sum = sums_[tensor];
  sum.subtrees.clear();
  return sum.present ? plan_->specs[tensor].own(std::move(sum.total)) : at::Tensor();
}

}  // namespace detddp::detail
