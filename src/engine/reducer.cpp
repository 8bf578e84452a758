#include "engine/reducer.h"

#include <algorithm>
#include <utility>

#include "device/sum.h"

namespace detddp::detail {

void Reducer::start(std::vector<TensorSpec> specs, std::span<const Range> workers) {
  if (specs != plan_.specs) {
    plan_ = BucketPlan(std::move(specs), bucket_bytes_, /*for_gpus=*/!dist_->device().is_cpu());
  }
  clear();
  sums_.resize(plan_.specs.size());
  for (Sum& sum : sums_) {
    for (const Range& ranks : workers) {
      sum.workers.emplace_back(ranks.begin, dist_->topology().replicas());
    }
    sum.ready.assign(workers.size(), false);
    sum.pending_workers = workers.size();
  }
  for (const Bucket& bucket : plan_.buckets) {
    progress_.push_back({.pending_segments = bucket.segments.size()});
  }
}

void Reducer::clear() {
  for (Sum& sum : sums_) {
    sum.workers.clear();
    sum.subtrees.clear();
    sum.total.reset();
    sum.present = false;
  }
  progress_.clear();
  next_bucket_ = 0;
  error_ = nullptr;
}

void Reducer::add(std::size_t worker, std::size_t tensor, std::int64_t rank, at::Tensor value) {
  const TensorSpec& spec = plan_.specs[tensor];
  sums_[tensor].workers[worker].push(rank, spec.conform(std::move(value)),
                                     [&](at::Tensor left, at::Tensor right) {
                                       return spec.add(std::move(left), std::move(right));
                                     });
}

// Returns whether that made a bucket ready.
bool Reducer::mark_ready_locked(std::size_t worker, std::size_t tensor) {
  Sum& sum = sums_[tensor];
  if (sum.ready[worker]) {
    return false;
  }
  sum.ready[worker] = true;
  bool ready = false;
  if (--sum.pending_workers == 0) {
    for (const std::size_t bucket : plan_.buckets_of[tensor]) {
      ready |= --progress_[bucket].pending_segments == 0;
    }
  }
  return ready;
}

void Reducer::mark_ready(std::size_t worker, std::size_t tensor) {
  const std::scoped_lock lock(mutex_);
  if (mark_ready_locked(worker, tensor)) {
    changed_.notify_all();
  }
}

void Reducer::mark_all_ready(std::size_t worker) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t tensor = 0; tensor < sums_.size(); ++tensor) {
    mark_ready_locked(worker, tensor);
  }
  changed_.notify_all();
}

// Sorts the workers' partials into the devices' subtrees, and finds memory for each sum.
void Reducer::place(std::size_t tensor) {
  Sum& sum = sums_[tensor];
  const TensorSpec& spec = plan_.specs[tensor];
  const std::vector<LocalSubtree>& subtrees = dist_->local_subtrees();
  sum.subtrees.resize(subtrees.size());
  std::size_t index = 0;
  for (PartialSums<at::Tensor>& worker : sum.workers) {
    for (Partial<at::Tensor>& partial : worker.partials()) {
      while (!subtrees[index].ranks.contains(partial.rank)) {
        ++index;
      }
      sum.subtrees[index].partials.push_back(std::move(partial));
    }
  }

  for (index = 0; index < subtrees.size(); ++index) {
    auto& [partials, subtree_sum] = sum.subtrees[index];
    if (partials.empty()) {
      continue;
    }
    sum.present = true;
    const auto reusable = std::ranges::find_if(partials, is_writable, &Partial<at::Tensor>::value);
    if (reusable == partials.end() && partials.size() == 1) {
      subtree_sum = partials.front().value;
      continue;
    }
    subtree_sum =
        reusable != partials.end() ? reusable->value : spec.allocate(subtrees[index].device);
    if (subtrees[index].device == dist_->device()) {
      sum.total = subtree_sum;
    }
  }
  if (dist_->is_single_device()) {
    sum.total = sum.subtrees.front().sum;
  } else if (!sum.total.defined()) {
    sum.total = spec.allocate(dist_->device());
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
  const Bucket& bucket = plan_.buckets[index];
  changed_.wait(lock, [&] { return progress_[index].pending_segments == 0; });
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

void Reducer::wait_for(std::size_t bucket) {
  std::unique_lock lock(mutex_);
  if (next_bucket_ == bucket) {
    sum_next_bucket(lock);
  }
  changed_.wait(lock, [&] { return progress_[bucket].summed; });
  if (error_) {
    std::rethrow_exception(error_);
  }
}

BucketViews Reducer::views_of(std::size_t bucket) const {
  // An empty tensor has no address, and a null one would mean that it is missing.
  static std::byte nothing{};
  BucketViews all{plan_.buckets[bucket].type};
  for (const Segment& segment : plan_.buckets[bucket].segments) {
    const auto start = [&](const at::Tensor& values) {
      return segment.elements.empty()
                 ? &nothing
                 : bytes_of(values) + (segment.elements.begin * size_of(all.type));
    };
    const Sum& sum = sums_[segment.tensor];
    BucketView& view = all.views.emplace_back(segment.elements.size());
    view.total = start(sum.total);
    for (const Subtree& subtree : sum.subtrees) {
      view.subtrees.push_back(subtree.sum.defined() ? start(subtree.sum) : nullptr);
    }
  }
  return all;
}

at::Tensor Reducer::take(std::size_t tensor) {
  Sum& sum = sums_[tensor];
  sum.subtrees.clear();
  return sum.present ? plan_.specs[tensor].own(std::move(sum.total)) : at::Tensor();
}

}  // namespace detddp::detail
