#include "data/permutation.h"

#include <bit>

#include "kernels/cpu/random.h"

namespace detddp::detail {
namespace {

// SplitMix64's output function.
constexpr std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

constexpr std::uint64_t mask(int bits) { return (std::uint64_t{1} << bits) - 1; }

}  // namespace

Permutation::Permutation(std::int64_t size, const Draw& draw) : size_(size) {
  if (size <= kLargestTable) {
    table_.resize(size);
    fill_permutation(draw, table_);
    return;
  }
  const int bits = 64 - std::countl_zero(size_ - 1);
  low_bits_ = bits / 2;
  high_bits_ = bits - low_bits_;
  for (int round = 0; round < kRounds; ++round) {
    const PhiloxBlock words = draw.block(round);
    keys_[round] = join_words(words[0], words[1]);
  }
}

// Adds where most Feistel networks use xor, which yields even permutations only.
std::uint64_t Permutation::encipher(std::uint64_t value) const {
  std::uint64_t low = value & mask(low_bits_);
  std::uint64_t high = value >> low_bits_;
  for (int round = 0; round < kRounds; round += 2) {
    high = (high + mix(low ^ keys_[round])) & mask(high_bits_);
    low = (low + mix(high ^ keys_[round + 1])) & mask(low_bits_);
  }
  return (high << low_bits_) | low;
}

std::int64_t Permutation::operator[](std::int64_t position) const {
  if (!table_.empty()) {
    return table_[position];
  }
  // The network permutes fewer than 2 * size values. Walking its cycle skips those out of range.
  std::uint64_t value = encipher(position);
  while (value >= size_) {
    value = encipher(value);
  }
  return static_cast<std::int64_t>(value);
}

}  // namespace detddp::detail
