#pragma once

#include <ATen/core/Tensor.h>
#include <detddp/job.h>
#include <detddp/random_scope.h>
#include <detddp/range.h>
#include <torch/data/example.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace detddp {

/// How one global batch falls on the replicas.
struct BatchShape {
  /// Samples over all replicas.
  std::int64_t size = 0;
  std::int64_t replicas = 1;
  /// The ranks of this process.
  Range ranks;
  /// False if the batch's epoch drops or repeats samples.
  bool exact = true;
  /// Where a loader's batch comes from: its epoch, and its number in that epoch.
  std::int64_t epoch = 0;
  std::int64_t index = 0;

  /// The rows of the global batch that form the shard of `rank`.
  Range rows(std::int64_t rank) const { return Range{0, size}.part(rank, replicas); }

  /// This process's ranks that have samples. Empty shards are always the last ones.
  Range busy_ranks() const { return {ranks.begin, std::clamp(size, ranks.begin, ranks.end)}; }
};

/// This process's shards of one global batch.
template <typename Shard>
struct Batch {
  BatchShape shape;
  /// One for each of `shape.busy_ranks()`.
  std::vector<Shard> shards;

  /// Samples over all replicas.
  std::int64_t size() const { return shape.size; }

  Shard& shard(std::int64_t rank) { return shards.at(index(rank)); }
  const Shard& shard(std::int64_t rank) const { return shards.at(index(rank)); }

 private:
  std::size_t index(std::int64_t rank) const {
    return static_cast<std::size_t>(rank - shape.ranks.begin);
  }
};

namespace detail {
BatchShape batch_shape(const Job& job, std::int64_t size);
/// The start of the streams for one `make_batch`, but for the rank.
StreamKey batch_key(const Job& job);
Batch<torch::data::Example<>> scatter_example(const Job& job, const torch::data::Example<>& whole);

template <typename Shard, typename Convert>
auto convert_shards(Batch<Shard> batch, const Convert& convert) {
  Batch<std::invoke_result_t<Convert, Shard&>> converted{batch.shape, {}};
  for (Shard& shard : batch.shards) {
    converted.shards.push_back(convert(shard));
  }
  return converted;
}
}  // namespace detail

/// A batch of `size` samples, without a loader. `make_shard(rows)` builds each non-empty shard.
/// It runs under a random stream of that shard's own, keyed by one draw from the caller's.
/// It should copy its rows: the alignment of a view can change an operator's bits.
template <typename MakeShard>
auto make_batch(const Job& job, std::int64_t size, MakeShard&& make_shard) {
  Batch<std::decay_t<std::invoke_result_t<MakeShard&, Range>>> batch;
  batch.shape = detail::batch_shape(job, size);
  const Range ranks = batch.shape.busy_ranks();
  StreamKey key = detail::batch_key(job);
  for (std::int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
    key.rank = static_cast<std::uint64_t>(rank);
    const RandomScope scope(key);
    batch.shards.push_back(make_shard(batch.shape.rows(rank)));
  }
  return batch;
}

/// Cuts a global batch into shards along dimension 0. Throws `Error` if the lengths differ, or
/// a tensor requires a gradient, which would not reach it.
Batch<torch::data::Example<>> scatter(const Job& job, const at::Tensor& data,
                                      const at::Tensor& target);
/// The same for a stock loader's batch. Also throws unless every process has the same one, which a
/// `DetSampler` gives with `global_view`.
template <std::same_as<torch::data::Example<>> Example>
Batch<Example> scatter(const Job& job, const Example& batch) {
  return detail::scatter_example(job, batch);
}
/// Each shard is a vector.
Batch<std::vector<at::Tensor>> scatter(const Job& job, const std::vector<at::Tensor>& tensors);

/// With one tensor, each shard is a tensor. With three or more, it is a tuple.
template <std::convertible_to<at::Tensor>... Rest>
  requires(sizeof...(Rest) != 1)
auto scatter(const Job& job, const at::Tensor& first, const Rest&... rest) {
  return detail::convert_shards(
      scatter(job, std::vector<at::Tensor>{first, rest...}), [](auto& parts) {
        if constexpr (sizeof...(Rest) == 0) {
          return std::move(parts[0]);
        } else {
          return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
            return std::tuple(std::move(parts[kIndex])...);
          }(std::make_index_sequence<1 + sizeof...(Rest)>());
        }
      });
}

}  // namespace detddp
