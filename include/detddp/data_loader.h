#pragma once

#include <detddp/batch.h>
#include <detddp/detail/loader_core.h>
#include <detddp/detail/nested.h>
#include <detddp/sampler.h>
#include <torch/arg.h>

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace detddp {

struct LoaderOptions {
  static constexpr std::int64_t kMaxPrefetch = 1024;

  /// Threads that load shards, each from its own copy of the data set. With 0, the caller loads
  /// them. By default the job's threads, up to 4. Never changes the bits.
  TORCH_ARG(std::optional<std::int64_t>, workers);
  /// Batches held ready or in progress. By default 2, or enough to occupy the workers.
  TORCH_ARG(std::optional<std::int64_t>, prefetch);
  /// Names the loader's random streams. By default its number in order of construction.
  TORCH_ARG(std::optional<std::string>, name);
};

/// One iteration over an epoch's batches. Its end, or the loader's next, stops the workers.
template <typename Shard>
class Epoch {
 public:
  class Iterator {
   public:
    using value_type = Batch<Shard>;
    using difference_type = std::ptrdiff_t;

    explicit Iterator(Epoch& epoch) : epoch_(&epoch) { ++*this; }

    Batch<Shard>& operator*() const { return *operator->(); }
    Batch<Shard>* operator->() const { return epoch_->current_.get(); }
    Iterator& operator++() {
      epoch_->current_.reset();
      if (auto batch = epoch_->next()) {
        epoch_->current_ = std::make_unique<Batch<Shard>>(std::move(*batch));
      }
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !epoch_->current_; }

   private:
    Epoch* epoch_;
  };

  Epoch(std::shared_ptr<detail::LoaderCore> core, std::int64_t epoch,
        std::optional<std::int64_t> first_batch)
      : core_(std::move(core)), iteration_(core_->start(epoch, first_batch)) {}
  ~Epoch() {
    if (core_) {
      core_->stop(iteration_);
    }
  }
  Epoch(Epoch&&) noexcept = default;
  Epoch& operator=(Epoch&& other) noexcept {
    std::swap(core_, other.core_);
    std::swap(iteration_, other.iteration_);
    std::swap(current_, other.current_);
    return *this;
  }

  /// Makes this iteration leave the loader's position alone, as `DetDDP::evaluate` does.
  void keep_position() { core_->keep_position(iteration_); }

  /// The next batch, or nothing after the last. If the data set threw, this throws
  /// `ReplicaError` in every process, and the following call moves on to the batch after.
  std::optional<Batch<Shard>> next() {
    auto loaded = core_->next(iteration_);
    if (!loaded) {
      return std::nullopt;
    }
    Batch<Shard> batch{loaded->shape, {}};
    for (const auto& shard : loaded->shards) {
      batch.shards.push_back(std::move(*static_cast<Shard*>(shard.get())));
    }
    return batch;
  }

  Iterator begin() & { return Iterator(*this); }
  /// The iterator would outlive the `Epoch`. Keep that in a variable, or call `next`.
  Iterator begin() && = delete;
  std::default_sentinel_t end() const { return {}; }

 private:
  std::shared_ptr<detail::LoaderCore> core_;
  std::uint64_t iteration_;
  std::unique_ptr<Batch<Shard>> current_;
};

/// Loads each replica's shard with one `get_batch` call, under a generator keyed by (seed, rank,
/// loader, epoch) and the batch's number. Which worker loads a shard, and when, cannot matter.
template <typename Shard>
class DataLoader {
 public:
  /// Throws `Error` if the data set's size is not the sampler's, or an option is out of range.
  template <typename Dataset>
  DataLoader(const Dataset& dataset, const DetSampler& sampler, const LoaderOptions& options)
      : sampler_(sampler),
        core_(std::make_shared<detail::LoaderCore>(sampler, options, dataset.size(), [&] {
          return [copy = std::make_shared<Dataset>(dataset)](
                     std::vector<std::size_t>&& indices,
                     [[maybe_unused]] const detail::Upload& upload) {
            auto shard = std::make_shared<Shard>(copy->get_batch(std::move(indices)));
            if constexpr (detail::kPlaceable<Shard>) {
              if (upload) {
                detail::map_tensors(*shard, upload);
              }
            }
            return shard;
          };
        })) {}

  /// The batches of `epoch` from `first_batch` on: by default all, or the rest after a position
  /// that a checkpoint has just restored. Skipped batches cost nothing.
  Epoch<Shard> epoch(std::int64_t epoch, std::optional<std::int64_t> first_batch = {}) {
    return {core_, epoch, first_batch};
  }

  /// The place after the last batch handed out. It moves to the next epoch after the last.
  DataPosition position() const { return core_->position(); }

  /// Sets the position, as a checkpoint does. After you cut an epoch short, `seek({epoch + 1, 0})`
  /// makes a checkpoint go on with the next.
  void seek(DataPosition position) { core_->restore(position); }

  /// Batches in each epoch.
  std::int64_t batches() const { return sampler_.batches(); }
  const DetSampler& sampler() const { return sampler_; }

 private:
  friend class Checkpoint;
  DetSampler sampler_;
  std::shared_ptr<detail::LoaderCore> core_;
};

/// A loader over any stateless LibTorch data set or `.map()` chain.
template <typename Dataset>
DataLoader<typename Dataset::BatchType> make_data_loader(const Dataset& dataset,
                                                         const DetSampler& sampler,
                                                         const LoaderOptions& options = {}) {
  static_assert(!Dataset::is_stateful,
                "detddp::make_data_loader: a stateful data set hands out samples in the order its "
                "workers ask; derive from torch::data::Dataset, which loads by index");
  static_assert(std::is_copy_constructible_v<Dataset>,
                "detddp::make_data_loader: each worker copies the data set; wrap one that cannot "
                "be copied with torch::data::datasets::make_shared_dataset");
  return {dataset, sampler, options};
}

}  // namespace detddp
