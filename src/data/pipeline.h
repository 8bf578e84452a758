#pragma once

#include <c10/util/FunctionRef.h>
#include <tbb/task_arena.h>
#include <tbb/task_group.h>

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include <detddp/detail/loader_core.h>

#include "data/batch_order.h"

namespace detddp::detail {

/// Loads the shard of `rank` in a batch, using the data set copy of `worker`.
using LoadTask = std::function<AnyShard(std::size_t worker, std::int64_t batch, std::int64_t rank)>;

/// Loads a run of batches ahead of their consumer: a oneTBB pipeline whose items are shards.
class Pipeline {
 public:
  /// Starts at once, and holds at most `prefetch` batches that were not yet taken.
  Pipeline(const BatchOrder& order, Range batches, std::int64_t workers, std::int64_t prefetch,
           LoadTask load);
  /// Waits only for the shards that are being loaded.
  ~Pipeline() { stop(); }
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  /// Waits for the next batch's shards. Rethrows the exception of its lowest rank that failed.
  std::vector<AnyShard> take();

 private:
  struct Item {
    std::int64_t batch = 0;
    std::int64_t rank = 0;
  };
  struct Loading {
    std::vector<AnyShard> shards;
    std::vector<std::exception_ptr> errors;
    std::int64_t missing = 0;
  };

  void run();
  std::optional<Item> next_item();
  void load(Item item);
  void stop() noexcept;

  const BatchOrder* order_;
  std::int64_t end_batch_;
  std::int64_t prefetch_;
  LoadTask load_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Item next_item_;
  std::int64_t next_taken_;
  std::map<std::int64_t, Loading> loading_;
  std::vector<std::size_t> idle_workers_;
  bool stopping_ = false;

  tbb::task_arena arena_;
  tbb::task_group group_;
  std::vector<std::thread> threads_;
};

}  // namespace detddp::detail
