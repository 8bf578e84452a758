#include "data/blocks.h"

#include <algorithm>
#include <optional>

#include "data/population.h"
#include "ops/random/stream.h"
#include "support/error.h"
#include "trace/hasher.h"

namespace detddp::detail {

Blocks::Blocks(std::int64_t size, const SamplerOptions& options)
    : starts{0}, buffer(options.buffer_blocks()) {
  check_range("DetSampler: buffer_blocks", buffer, 0, DetSampler::kMaxTable);
  if (const auto& sizes = options.blocks()) {
    if (options.block_size()) {
      fail("DetSampler: both blocks and block_size are set; give one");
    }
    for (const std::int64_t block : integers_in(*sizes, "the blocks' sizes")) {
      check_range("DetSampler: a block's size", block, 0, size);
      starts.push_back(std::min(starts.back() + block, size + 1));
    }
    if (starts.back() != size) {
      fail("DetSampler: the blocks' sizes do not add up to the ", size,
           " samples; give each block's count, in order");
    }
  } else {
    const std::int64_t block = options.block_size().value_or(size);
    check_range("DetSampler: block_size", block, ((size - 1) / DetSampler::kMaxTable) + 1,
                DetSampler::kMaxSize);
    while (starts.back() < size) {
      starts.push_back(std::min(starts.back() + block, size));
    }
  }
  fields = {{"blocks", Hasher().bytes(std::as_bytes(std::span(starts))).hex()},
            {"buffer blocks", concat(buffer)}};
}

BlockOrder::BlockOrder(const Blocks& blocks, const Generator& generator)
    : blocks_(&blocks), generator_(generator), starts_{0} {
  const std::int64_t count = std::ssize(blocks.starts) - 1;
  const Permutation permutation(count, take_draw(generator_));
  for (std::int64_t place = 0; place < count; ++place) {
    const std::int64_t block = order_.emplace_back(permutation[place]);
    starts_.push_back(starts_.back() + blocks.starts[block + 1] - blocks.starts[block]);
  }
}

void BlockOrder::to_members(std::span<std::int64_t> positions) const {
  const auto place_of = [&](std::int64_t position) {
    return std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
  };
  const std::int64_t buffer = blocks_->buffer;
  Range buffered;
  std::optional<Permutation> within;
  for (std::int64_t& position : positions) {
    if (buffer > 0) {
      if (!within || position < buffered.begin || position >= buffered.end) {
        const std::int64_t number = place_of(position) / buffer;
        buffered = {starts_[number * buffer],
                    starts_[std::min((number + 1) * buffer, std::ssize(order_))]};
        Generator own = generator_;
        own.seek(number + 1);
        within.emplace(buffered.size(), take_draw(own));
      }
      position = buffered.begin + (*within)[position - buffered.begin];
    }
    const std::int64_t place = place_of(position);
    position += blocks_->starts[order_[place]] - starts_[place];
  }
}

}  // namespace detddp::detail
