#pragma once

// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
// This scalar form defines the words of every draw, on host and device.

#include <c10/macros/Macros.h>

#include <array>
#include <cstdint>

namespace detddp::detail {

using PhiloxBlock = std::array<std::uint32_t, 4>;
using PhiloxKey = std::array<std::uint32_t, 2>;

inline constexpr int kPhiloxRounds = 10;
inline constexpr std::uint32_t kPhiloxMultiplier0 = 0xD2511F53;
inline constexpr std::uint32_t kPhiloxMultiplier1 = 0xCD9E8D57;
inline constexpr std::uint32_t kPhiloxKeyStep0 = 0x9E3779B9;
inline constexpr std::uint32_t kPhiloxKeyStep1 = 0xBB67AE85;

C10_HOST_DEVICE constexpr std::uint32_t low_word(std::uint64_t value) {
  return static_cast<std::uint32_t>(value);
}

C10_HOST_DEVICE constexpr std::uint32_t high_word(std::uint64_t value) {
  return static_cast<std::uint32_t>(value >> 32);
}

C10_HOST_DEVICE constexpr std::uint64_t join_words(std::uint32_t low, std::uint32_t high) {
  return (std::uint64_t{high} << 32) | low;
}

C10_HOST_DEVICE constexpr PhiloxBlock philox(PhiloxBlock counter, PhiloxKey key) {
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const std::uint64_t first = std::uint64_t{kPhiloxMultiplier0} * counter[0];
    const std::uint64_t second = std::uint64_t{kPhiloxMultiplier1} * counter[2];
    counter = {high_word(second) ^ counter[1] ^ key[0], low_word(second),
               high_word(first) ^ counter[3] ^ key[1], low_word(first)};
    key = {key[0] + kPhiloxKeyStep0, key[1] + kPhiloxKeyStep1};
  }
  return counter;
}

/// One random call's endless sequence of 32-bit words, four to a block.
struct Draw {
  std::uint64_t key = 0;
  /// The upper half of every block's counter.
  std::uint64_t nonce = 0;

  C10_HOST_DEVICE constexpr PhiloxBlock block(std::uint64_t index) const {
    return philox({low_word(index), high_word(index), low_word(nonce), high_word(nonce)},
                  {low_word(key), high_word(key)});
  }
};

}  // namespace detddp::detail
