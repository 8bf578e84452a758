#include "engine/reducer_set.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace detddp::detail {

bool ReducerSet::is_empty() const {
  return std::ranges::all_of(reducers_,
                             [](const Reducer* reducer) { return reducer->plan().specs.empty(); });
}

void ReducerSet::attempt(c10::function_ref<void()> work) const {
  try {
    work();
  } catch (...) {
    // The others are in the middle of this sum, and no later call could line up with them.
    dist_->close(concat("process ", dist_->process_group().process(),
                        " failed in a sum: ", describe(std::current_exception())));
    // The totals are about to be freed, and kernels that write them may still be queued.
    dist_->join_streams();
    throw;
  }
}

void ReducerSet::send_overlapped() {
  attempt([&] {
    for (Reducer* reducer : reducers_) {
      for (std::size_t index = 0; index < reducer->plan().overlapped; ++index) {
        reducer->wait_for(index);
        if (dist_->is_single_device()) {
          continue;
        }
        BucketViews bucket = reducer->views_of(index);
        dist_->all_reduce({&bucket, 1});
        for (std::size_t view = 0; dist_->device().is_cpu() && view < bucket.views.size(); ++view) {
          reducer->is_present(reducer->plan().buckets[index].segments[view].tensor) =
              bucket.views[view].present;
        }
      }
    }
  });
}

void ReducerSet::sum_rest() { std::ranges::for_each(reducers_, &Reducer::sum_locally); }

void ReducerSet::send_rest(Transfers extra) {
  attempt([&] {
    std::vector<BucketViews> buckets;
    for (Reducer* reducer : reducers_) {
      const BucketPlan& plan = reducer->plan();
      for (std::size_t index = plan.overlapped; index < plan.buckets.size(); ++index) {
        reducer->wait_for(index);
        if (!dist_->is_single_device()) {
          buckets.push_back(reducer->views_of(index));
        }
      }
    }
    if (!buckets.empty() || !extra.sends.empty()) {
      dist_->all_reduce(buckets, std::move(extra));
    }
    dist_->join_streams();
  });
}

// A bit for each tensor.
std::string ReducerSet::missing() const {
  std::string bits;
  std::size_t place = 0;
  for (Reducer* reducer : reducers_) {
    for (std::size_t tensor = 0; tensor < reducer->plan().specs.size(); ++tensor, ++place) {
      if (!reducer->is_present(tensor)) {
        bits.resize((place / 8) + 1);
        bits.back() = static_cast<char>(bits.back() | (1 << (place % 8)));
      }
    }
  }
  return bits;
}

void ReducerSet::merge_missing(std::span<const std::string> by_process) {
  std::size_t place = 0;
  for (Reducer* reducer : reducers_) {
    for (std::size_t tensor = 0; tensor < reducer->plan().specs.size(); ++tensor, ++place) {
      reducer->is_present(tensor) = std::ranges::any_of(by_process, [&](const std::string& bits) {
        return place / 8 >= bits.size() || (bits[place / 8] & (1 << (place % 8))) == 0;
      });
    }
  }
}

void ReducerSet::agree_on_missing(bool waits) {
  if (!dist_->uses_nccl() || is_empty()) {
    return;
  }
  attempt([&] {
    if (waits) {
      dist_->synchronize();
    }
    merge_missing(dist_->process_group().all_gather({"the end of a sum"}, missing()));
  });
}

}  // namespace detddp::detail
