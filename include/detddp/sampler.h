#pragma once

#include <detddp/batch.h>
#include <detddp/job.h>
#include <torch/arg.h>
#include <torch/data/samplers/base.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace detddp {

namespace detail {
struct SamplerState;
}

/// A place in the data: the epoch, and the number of the next batch in it.
struct DataPosition {
  std::int64_t epoch = 0;
  std::int64_t batch = 0;

  bool operator==(const DataPosition&) const = default;
};

/// What becomes of an epoch's last samples when they do not fill a batch.
enum class Tail : std::uint8_t {
  /// They form a smaller batch, which may have uneven or empty shards.
  Keep,
  Drop,
  /// The batch is filled up from the start of the epoch's order.
  Pad,
};

struct SamplerOptions {
  TORCH_ARG(bool, shuffle) = true;
  TORCH_ARG(Tail, tail) = Tail::Keep;
  /// A vector of integers: the data set indices that an epoch visits, in place of all.
  TORCH_ARG(std::optional<at::Tensor>, subset);
  /// One for each sample of the data set. Samples are then drawn in proportion.
  TORCH_ARG(std::optional<at::Tensor>, weights);
  /// With weights, whether an epoch may draw a sample again. If not, it draws none of weight 0.
  TORCH_ARG(bool, replacement) = true;
  /// Samples in each epoch. By default as many as there are; without replacement, at most that.
  TORCH_ARG(std::optional<std::int64_t>, samples);
  /// Keys the order. Samplers of one size and name have one order, and so have two without a name.
  TORCH_ARG(std::optional<std::string>, name);

  /// The sizes of runs of consecutive samples, such as files. An epoch visits those in a random
  /// order, so that only a few are open at a time.
  TORCH_ARG(std::optional<at::Tensor>, blocks);
  /// In place of that, one size for all but the last.
  TORCH_ARG(std::optional<std::int64_t>, block_size);
  /// How many blocks' samples are shuffled together. With 0, each block is read from start to end.
  TORCH_ARG(std::int64_t, buffer_blocks) = 1;

  /// One integer for each sample of the data set. Batches then hold samples of like length.
  TORCH_ARG(std::optional<at::Tensor>, lengths);
  /// How many batches' samples are sorted by length together. More gives less padding, and less
  /// variety from epoch to epoch.
  TORCH_ARG(std::int64_t, pool_batches) = 100;
  /// In place of that, batches vary in size: each has at most this many tokens when padded to its
  /// longest sample, and at most the global batch of samples.
  TORCH_ARG(std::optional<std::int64_t>, max_tokens);

  /// A stock loader yields the global batch in every process, for `DetDDPOptions::global_view`.
  TORCH_ARG(bool, global_view) = false;
};

/// Orders a data set by (seed, epoch, size) alone, in constant memory and with constant-time seek.
/// A subset, weights and lengths are copied, at 8 bytes a sample. With lengths, or without
/// replacement, each epoch sorts a table of its samples.
///
/// It serves both `detddp::make_data_loader` and the stock `torch::data::make_data_loader`.
/// Copies share one position, so `set_epoch` on your copy reaches the one in a stock loader.
class DetSampler : public torch::data::samplers::Sampler<> {
 public:
  static constexpr std::int64_t kMaxSize = std::int64_t{1} << 62;
  static constexpr std::int64_t kMaxBatch = std::int64_t{1} << 30;
  /// The most blocks, and the most samples in an epoch that needs a table.
  static constexpr std::int64_t kMaxTable = std::int64_t{1} << 31;

  /// Throws `Error` if a size, index or weight is out of range, or `Tail::Drop` would leave no
  /// batch.
  DetSampler(const Job& job, std::size_t size, std::int64_t global_batch,
             const SamplerOptions& options = {});
  /// The same for `dataset.size()`. Throws `Error` if that is unknown.
  DetSampler(const Job& job, std::optional<std::size_t> size, std::int64_t global_batch,
             const SamplerOptions& options = {});

  // No moves: a sampler that was moved into a loader still controls it.
  DetSampler(const DetSampler&) = default;
  DetSampler& operator=(const DetSampler&) = default;
  ~DetSampler() override = default;

  /// The data set's.
  std::int64_t size() const;
  /// Samples in each epoch, before its tail is dropped or padded.
  std::int64_t samples() const;
  std::int64_t global_batch() const;
  /// Batches in each epoch.
  std::int64_t batches() const;

  /// The data set indices of one global batch. Leaves the position alone.
  std::vector<std::size_t> indices(std::int64_t epoch, std::int64_t batch) const;

  /// The position that `next`, and so a stock loader, reads from. detddp's loader has its own.
  std::int64_t epoch() const;
  std::int64_t next_batch() const;
  void seek(std::int64_t epoch, std::int64_t batch);
  /// Goes to the start of the epoch, unless a checkpoint has just restored a position in it.
  void set_epoch(std::int64_t epoch);

  /// Moves to the next epoch, unless nothing was read since the position was set. So an order
  /// never repeats by accident, and a stock loader's `begin()` keeps a position that you chose.
  void reset(std::optional<std::size_t> new_size = std::nullopt) override;

  /// This process's part of the next batch, or with `global_view` all of it. Throws `Error` unless
  /// `batch_size` is the global batch.
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;

  void save(torch::serialize::OutputArchive& archive) const override;
  /// Throws `Error`, and keeps its position, if the archive is of a sampler with other settings.
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend struct detail::SamplerState;
  std::shared_ptr<detail::SamplerState> state_;
};

}  // namespace detddp
