#include "data/length_buckets.h"

#include <algorithm>

#include "support/error.h"
#include "trace/hasher.h"

namespace detddp::detail {

LengthBuckets::LengthBuckets(const at::Tensor& lengths, const Population& population,
                             std::int64_t data_size, std::int64_t global_batch,
                             const SamplerOptions& options) {
  const std::vector<std::int64_t> all = integers_in(lengths, "the lengths");
  if (std::ssize(all) != data_size) {
    fail("DetSampler: there are ", all.size(), " lengths; give one for each of the data set's ",
         data_size, " samples");
  }
  const std::optional<std::int64_t> max_tokens = options.max_tokens();
  check_range("DetSampler: max_tokens", max_tokens.value_or(1), 1, DetSampler::kMaxSize);
  check_range("DetSampler: pool_batches", options.pool_batches(), 1, DetSampler::kMaxTable);
  for (std::int64_t member = 0; member < population.size(); ++member) {
    const std::int64_t index = population.index_of(member);
    if (all[index] < 0 || all[index] > max_tokens.value_or(all[index])) {
      fail("DetSampler: sample ", index, " has the length ", all[index],
           all[index] < 0
               ? "; give none below 0"
               : ", which no batch can hold; raise max_tokens, or leave it out of a subset");
    }
    lengths_.push_back(all[index]);
  }
  fields_.push_back({"lengths", Hasher().bytes(std::as_bytes(std::span(all))).hex()});
  if (max_tokens) {
    pool_ = population.size();
    fields_.push_back({"max tokens", concat(*max_tokens)});
    cut_by_tokens(*max_tokens, global_batch);
    pool_batches_ = std::ssize(cuts_) - 1;
  } else {
    pool_batches_ = options.pool_batches();
    pool_ = pool_batches_ * global_batch;
    fields_.push_back({"pool batches", concat(options.pool_batches())});
  }
}

void LengthBuckets::cut_by_tokens(std::int64_t max_tokens, std::int64_t global_batch) {
  std::vector<std::int64_t> sorted = lengths_;
  std::ranges::sort(sorted);
  cuts_ = {0};
  for (std::int64_t place = 0; place < std::ssize(sorted); ++place) {
    const std::int64_t with_it = place - cuts_.back() + 1;
    if (with_it > global_batch || sorted[place] > max_tokens / with_it) {
      cuts_.push_back(place);
    }
  }
  cuts_.push_back(std::ssize(sorted));
}

void LengthBuckets::sort(std::vector<std::int64_t>& members) const {
  for (std::int64_t start = 0; start < std::ssize(members); start += pool_) {
    std::ranges::stable_sort(
        std::span(members).subspan(start, std::min(pool_, std::ssize(members) - start)), {},
        [&](std::int64_t member) { return lengths_[member]; });
  }
}

}  // namespace detddp::detail
