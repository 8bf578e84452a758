#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/philox.h"

namespace detddp::detail {

/// A random order of [0, size), in bounded memory and with constant expected time for any position.
/// It is a stored format: see docs/formats.md.
class Permutation {
 public:
  Permutation(std::int64_t size, const Draw& draw);

  std::int64_t operator[](std::int64_t position) const;

 private:
  // A Feistel network on few bits reaches only some orders, and those unevenly.
  static constexpr std::int64_t kLargestTable = 4096;
  static constexpr int kRounds = 12;

  std::uint64_t encipher(std::uint64_t value) const;

  std::uint64_t size_;
  std::vector<std::int64_t> table_;
  int low_bits_ = 0;
  int high_bits_ = 0;
  std::array<std::uint64_t, kRounds> keys_{};
};

}  // namespace detddp::detail
