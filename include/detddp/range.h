#pragma once

#include <algorithm>
#include <cstdint>

namespace detddp {

/// The half-open interval [begin, end) of ranks or rows.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  constexpr std::int64_t size() const { return end - begin; }
  constexpr bool empty() const { return begin == end; }
  constexpr bool contains(std::int64_t value) const { return begin <= value && value < end; }

  /// Piece `index` of `parts` consecutive pieces, the first `size() % parts` of them one longer.
  /// This rule cuts batches into shards and replicas into processes.
  constexpr Range part(std::int64_t index, std::int64_t parts) const {
    const auto start = [&](std::int64_t i) {
      return begin + (i * (size() / parts)) + std::min(i, size() % parts);
    };
    return {start(index), start(index + 1)};
  }

  constexpr bool operator==(const Range&) const = default;
};

}  // namespace detddp
