#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

namespace detddp {

/// Names a random stream. Keys that differ in any bit give independent streams.
struct StreamKey {
  std::uint64_t seed = 0;
  std::uint64_t rank = 0;
  /// A logical lane (see `lane`), never an operating-system thread.
  std::uint64_t thread = 0;
  std::uint64_t epoch = 0;

  bool operator==(const StreamKey&) const = default;
};

/// The `StreamKey::thread` value for a lane with this name.
std::uint64_t lane(std::string_view name);

/// A position in a counter-based random stream: a small value with no lock and no shared state.
///
/// Every random call takes one draw, whatever the size of its tensor, and its values are a pure
/// function of (key, step, draw, element index). Also a standard uniform random bit generator.
class Generator {
 public:
  using result_type = std::uint64_t;

  explicit Generator(const StreamKey& key) : key_(key) {}

  const StreamKey& key() const { return key_; }
  std::uint64_t step() const { return step_; }
  /// The number of draws taken in this step.
  std::uint64_t draws() const { return draws_; }

  void seek(std::uint64_t step, std::uint64_t draws = 0) {
    step_ = step;
    draws_ = draws;
  }

  /// 64 random bits. Takes one draw.
  result_type operator()();
  static constexpr result_type min() { return 0; }
  static constexpr result_type max() { return std::numeric_limits<result_type>::max(); }

  /// A number in [0, 1). Takes one draw. Unlike the `std::` distributions, this and `integer`
  /// give the same values with every standard library.
  double uniform();

  /// An integer in [low, high). Takes one draw. Throws `Error` if the interval is empty.
  std::int64_t integer(std::int64_t low, std::int64_t high);

  /// The key and position as 64 portable bytes.
  std::vector<std::uint8_t> state() const;

  /// Throws `Error` if `state` is truncated, damaged, or of a newer format.
  static Generator from_state(std::span<const std::uint8_t> state);

  bool operator==(const Generator&) const = default;

 private:
  StreamKey key_;
  std::uint64_t step_ = 0;
  std::uint64_t draws_ = 0;
};

}  // namespace detddp
