#include "data/sampling.h"

#include <algorithm>
#include <array>
#include <limits>

#include "support/error.h"

namespace detddp::detail {

Sampling::Sampling(const Job& job, std::int64_t data_size, std::int64_t batch_size,
                   const SamplerOptions& options)
    : seed(job.seed()),
      name(options.name()),
      size(data_size),
      global_batch(batch_size),
      shuffle(options.shuffle()),
      tail(options.tail()),
      population(std::make_shared<const Population>(data_size, options)),
      length(options.samples().value_or(population->drawable())),
      replicas(job.replicas()),
      ranks(job.local_ranks()) {
  check_range("DetSampler: the data set's size", size, 1, DetSampler::kMaxSize);
  check_range("DetSampler: the global batch", global_batch, 1, DetSampler::kMaxBatch);
  check_range("DetSampler: the samples in an epoch", length, 1,
              population->has_replacement() ? DetSampler::kMaxSize : population->drawable());
  const bool is_weighted = population->is_weighted();
  if (is_weighted && !shuffle) {
    fail("DetSampler: weighted samples are drawn at random; leave shuffle on");
  }
  if (options.blocks() || options.block_size()) {
    if (is_weighted) {
      fail(
          "DetSampler: weighted samples come from anywhere, and not block by block; give weights "
          "or blocks");
    }
    blocks = std::make_shared<const Blocks>(population->size(), options);
  }
  if (options.max_tokens() && (!options.lengths() || is_weighted || blocks ||
                               length != population->size() || tail != Tail::Keep)) {
    fail(
        "DetSampler: max_tokens sorts all samples by length, so that every epoch has as many "
        "batches; give it lengths, and no weights, blocks, samples or tail");
  }
  if (options.lengths() || (is_weighted && !population->has_replacement())) {
    check_range("DetSampler: with lengths or without replacement, the samples",
                std::max(length, population->size()), 1, DetSampler::kMaxTable);
  }
  if (const auto& lengths = options.lengths()) {
    buckets =
        std::make_shared<const LengthBuckets>(*lengths, *population, size, global_batch, options);
  }
  if (batches() == 0) {
    fail("DetSampler: ", length, " samples do not fill a batch of ", global_batch,
         ", so Tail::Drop leaves none; use a smaller batch, or Tail::Keep");
  }
}

std::int64_t Sampling::batches() const {
  if (has_token_budget()) {
    return std::ssize(buckets->cuts()) - 1;
  }
  return tail == Tail::Drop ? length / global_batch : ((length - 1) / global_batch) + 1;
}

std::int64_t Sampling::smallest_batch() const {
  if (!has_token_budget()) {
    return tail == Tail::Keep ? ((length - 1) % global_batch) + 1 : global_batch;
  }
  std::int64_t smallest = global_batch;
  for (std::int64_t batch = 0; batch < batches(); ++batch) {
    smallest = std::min(smallest, buckets->cuts()[batch + 1] - buckets->cuts()[batch]);
  }
  return smallest;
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
  if (name) {
    all.push_back({"name", *name});
  }
  for (const Fields& more : {population->fields(), blocks ? blocks->fields : Fields(),
                             buckets ? buckets->fields() : Fields()}) {
    all.insert(all.end(), more.begin(), more.end());
  }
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

}  // namespace detddp::detail
