#include "data/pipeline.h"

#include <tbb/parallel_pipeline.h>

#include <numeric>
#include <utility>

namespace detddp::detail {

// Every place in the arena is reserved for our own threads. oneTBB's shared pool stops at one
// fewer than the cores, and workers that wait for a disk are worth having beyond that.
Pipeline::Pipeline(const BatchOrder& order, Range batches, std::int64_t workers,
                   std::int64_t prefetch, LoadTask load)
    : order_(&order),
      end_batch_(batches.end),
      prefetch_(prefetch),
      load_(std::move(load)),
      next_item_{batches.begin, order.shape(0).ranks.begin},
      next_taken_(batches.begin),
      idle_workers_(workers),
      arena_(static_cast<int>(workers), static_cast<unsigned>(workers)) {
  std::iota(idle_workers_.begin(), idle_workers_.end(), 0);
  arena_.execute([&] { group_.run([this] { run(); }); });
  try {
    for (std::int64_t worker = 0; worker < workers; ++worker) {
      threads_.emplace_back([this] { arena_.execute([&] { group_.wait(); }); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

void Pipeline::stop() noexcept {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) {
    thread.join();
  }
  arena_.execute([&] { group_.wait(); });
}

void Pipeline::run() {
  const auto issue = [this](tbb::flow_control& flow) {
    const std::optional<Item> item = next_item();
    if (!item) {
      flow.stop();
    }
    return item.value_or(Item{});
  };
  // Isolated, so that a data set that waits in oneTBB is not handed a second shard meanwhile.
  const auto work = [this](Item item) { tbb::this_task_arena::isolate([&] { load(item); }); };
  tbb::parallel_pipeline(arena_.max_concurrency(),
                         tbb::make_filter<void, Item>(tbb::filter_mode::serial_in_order, issue) &
                             tbb::make_filter<Item, void>(tbb::filter_mode::parallel, work));
}

std::optional<Pipeline::Item> Pipeline::next_item() {
  std::unique_lock lock(mutex_);
  // A small batch may have no shard in this process.
  while (next_item_.batch < end_batch_ && order_->shape(next_item_.batch).busy_ranks().empty()) {
    ++next_item_.batch;
  }
  changed_.wait(lock, [&] {
    return stopping_ || next_item_.batch == end_batch_ ||
           next_item_.batch < next_taken_ + prefetch_;
  });
  if (stopping_ || next_item_.batch == end_batch_) {
    return std::nullopt;
  }
  const Item item = next_item_;
  const Range ranks = order_->shape(item.batch).busy_ranks();
  if (item.rank == ranks.begin) {
    loading_[item.batch] = {std::vector<AnyShard>(ranks.size()),
                            std::vector<std::exception_ptr>(ranks.size()), ranks.size()};
  }
  next_item_ = item.rank + 1 < ranks.end ? Item{item.batch, item.rank + 1}
                                         : Item{item.batch + 1, ranks.begin};
  return item;
}

void Pipeline::load(Item item) {
  std::unique_lock lock(mutex_);
  if (stopping_) {
    return;
  }
  const std::size_t worker = idle_workers_.back();
  idle_workers_.pop_back();
  lock.unlock();

  AnyShard shard;
  std::exception_ptr error;
  try {
    shard = load_(worker, item.batch, item.rank);
  } catch (...) {
    error = std::current_exception();
  }

  lock.lock();
  idle_workers_.push_back(worker);
  Loading& batch = loading_.at(item.batch);
  const std::int64_t index = item.rank - order_->shape(item.batch).ranks.begin;
  batch.shards[index] = std::move(shard);
  batch.errors[index] = std::move(error);
  if (--batch.missing == 0) {
    changed_.notify_all();
  }
}

std::vector<AnyShard> Pipeline::take() {
  std::unique_lock lock(mutex_);
  const std::int64_t index = next_taken_;
  Loading batch;
  if (!order_->shape(index).busy_ranks().empty()) {
    changed_.wait(lock, [&] { return loading_.contains(index) && loading_[index].missing == 0; });
    batch = std::move(loading_.extract(index).mapped());
  }
  ++next_taken_;
  lock.unlock();
  changed_.notify_all();

  for (const std::exception_ptr& error : batch.errors) {
    if (error) {
      std::rethrow_exception(error);
    }
  }
  return std::move(batch.shards);
}

}  // namespace detddp::detail
