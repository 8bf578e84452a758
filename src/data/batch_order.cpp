#include "data/batch_order.h"

#include <algorithm>
#include <numeric>

#include "ops/random/stream.h"

namespace detddp::detail {
namespace {

Generator order_stream(const Sampling& sampling, const std::string& kind, std::int64_t epoch) {
  return Generator({sampling.seed, 0, lane(sampling.name ? kind + "/" + *sampling.name : kind),
                    static_cast<std::uint64_t>(epoch)});
}

}  // namespace

BatchOrder::BatchOrder(const Sampling& sampling, std::int64_t epoch)
    : sampling_(sampling), epoch_(epoch) {
  const Population& population = *sampling.population;
  const Generator start = order_stream(sampling, "order", epoch);
  Generator generator = start;
  draw_ = take_draw(generator);
  if (population.is_weighted()) {
    if (!population.has_replacement()) {
      table_ = population.draw_all(draw_);
    }
  } else if (sampling.shuffle && sampling.blocks) {
    block_order_.emplace(*sampling.blocks, start);
  } else if (sampling.shuffle) {
    permutation_.emplace(population.size(), draw_);
  }
  if (sampling.buckets) {
    sort_by_length();
  }
}

// After the tail is dropped or padded, or else the longest samples would always be dropped.
void BatchOrder::sort_by_length() {
  std::vector<std::int64_t> members(sampling_.tail == Tail::Keep
                                        ? sampling_.length
                                        : sampling_.batches() * sampling_.global_batch);
  std::iota(members.begin(), members.end(), 0);
  to_members(members);
  sampling_.buckets->sort(members);
  table_ = std::move(members);

  // Within their pool, so that blocks are still read a few at a time.
  batch_order_.resize(sampling_.batches());
  std::iota(batch_order_.begin(), batch_order_.end(), 0);
  Generator generator = order_stream(sampling_, "batch order", epoch_);
  const std::int64_t pool = sampling_.buckets->pool_batches();
  for (std::int64_t first = 0; sampling_.shuffle && first < sampling_.batches(); first += pool) {
    const std::int64_t count = std::min(pool, sampling_.batches() - first);
    const Permutation permutation(count, take_draw(generator));
    for (std::int64_t place = 0; place < count; ++place) {
      batch_order_[first + place] = first + permutation[place];
    }
  }
}

void BatchOrder::to_members(std::span<std::int64_t> positions) const {
  for (std::int64_t& position : positions) {
    // Only padding reaches past the end.
    position %= sampling_.length;
    if (!table_.empty()) {
      position = table_[position];
    } else if (sampling_.population->has_replacement()) {
      const auto words = draw_.block(position);
      position = sampling_.population->pick(join_words(words[0], words[1]));
    } else if (permutation_) {
      position = (*permutation_)[position];
    }
  }
  if (block_order_) {
    block_order_->to_members(positions);
  }
}

Range BatchOrder::positions_of(std::int64_t batch) const {
  const std::int64_t number = batch_order_.empty() ? batch : batch_order_[batch];
  if (sampling_.has_token_budget()) {
    return {sampling_.buckets->cuts()[number], sampling_.buckets->cuts()[number + 1]};
  }
  const std::int64_t first = number * sampling_.global_batch;
  const std::int64_t end = first + sampling_.global_batch;
  return {first, sampling_.tail == Tail::Keep ? std::min(end, sampling_.length) : end};
}

BatchShape BatchOrder::shape(std::int64_t batch) const {
  const bool has_all =
      sampling_.tail == Tail::Keep || sampling_.length % sampling_.global_batch == 0;
  return {.size = positions_of(batch).size(),
          .replicas = sampling_.replicas,
          .ranks = sampling_.ranks,
          .exact = has_all && !sampling_.population->has_replacement(),
          .epoch = epoch_,
          .index = batch};
}

std::vector<std::size_t> BatchOrder::indices(std::int64_t batch, Range rows) const {
  std::vector<std::int64_t> places(rows.size());
  std::iota(places.begin(), places.end(), positions_of(batch).begin + rows.begin);
  if (!sampling_.buckets) {
    to_members(places);
  }
  std::vector<std::size_t> result(places.size());
  std::ranges::transform(places, result.begin(), [&](std::int64_t place) {
    return sampling_.population->index_of(sampling_.buckets ? table_[place] : place);
  });
  return result;
}

}  // namespace detddp::detail
