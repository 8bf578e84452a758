#include "data/batch_order.h"

#include <algorithm>
#include <array>
#include <limits>

#include "ops/random/stream.h"
#include "support/error.h"

namespace detddp::detail {

std::int64_t Sampling::batches() const {
  return tail == Tail::Drop ? length / global_batch : ((length - 1) / global_batch) + 1;
}

Fields Sampling::fields() const {
  constexpr std::array kTails = {"keep", "drop", "pad"};
  Fields all = {{"data set size", concat(size)},
                {"global batch", concat(global_batch)},
                {"shuffle", shuffle ? "on" : "off"},
                {"tail", kTails.at(static_cast<std::size_t>(tail))}};
  if (length != size) {
    all.push_back({"samples", concat(length)});
  }
  std::ranges::copy(population->fields(), std::back_inserter(all));
  return all;
}

void Sampling::check_position(std::string_view who, std::int64_t epoch, std::int64_t batch) const {
  check_range(concat(who, ": the epoch"), epoch, 0, std::numeric_limits<std::int64_t>::max() - 1);
  check_range(concat(who, ": the batch"), batch, 0, batches());
}

void Sampling::check_follows(std::string_view who, DataPosition restored, std::int64_t epoch,
                             std::string_view start) const {
  if (epoch != restored.epoch + 1 || restored.batch != batches()) {
    fail(who, ": a checkpoint or seek restored epoch ", restored.epoch, ", but epoch ", epoch,
         " was asked for; start the loop at ", start, ", or seek to go elsewhere");
  }
}

BatchOrder::BatchOrder(const Sampling& sampling, std::int64_t epoch)
    : sampling_(sampling), epoch_(epoch) {
  Generator generator({sampling.seed, 0, lane("order"), static_cast<std::uint64_t>(epoch)});
  draw_ = take_draw(generator);
  if (sampling.shuffle && !sampling.population->is_weighted()) {
    permutation_.emplace(sampling.population->size(), draw_);
  }
}

std::int64_t BatchOrder::member_at(std::int64_t position) const {
  if (sampling_.population->is_weighted()) {
    const auto words = draw_.block(position);
    return sampling_.population->pick(join_words(words[0], words[1]));
  }
  return permutation_ ? (*permutation_)[position] : position;
}

BatchShape BatchOrder::shape(std::int64_t batch) const {
  const bool keeps = sampling_.tail == Tail::Keep;
  const std::int64_t full = sampling_.global_batch;
  return {.size = keeps ? std::min(full, sampling_.length - (batch * full)) : full,
          .replicas = sampling_.replicas,
          .ranks = sampling_.ranks,
          .exact = (keeps || sampling_.length % full == 0) && !sampling_.population->is_weighted(),
          .epoch = epoch_,
          .index = batch};
}

std::vector<std::size_t> BatchOrder::indices(std::int64_t batch, Range rows) const {
  std::vector<std::size_t> result;
  result.reserve(rows.size());
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    // Only padding reaches past the end.
    const std::int64_t position = ((batch * sampling_.global_batch) + row) % sampling_.length;
    result.push_back(sampling_.population->index_of(member_at(position)));
  }
  return result;
}

}  // namespace detddp::detail
