#include <detddp/generator.h>

#include <array>
#include <cstddef>
#include <cstring>

#include "kernels/distributions.h"
#include "ops/random/stream.h"
#include "support/error.h"
#include "support/hash.h"

namespace detddp {
namespace {

using Position = std::array<std::uint64_t, 6>;

Position position_of(const Generator& generator) {
  const StreamKey& key = generator.key();
  return {key.seed, key.rank, key.thread, key.epoch, generator.step(), generator.draws()};
}

struct StoredState {
  static constexpr std::array<char, 4> kMagic = {'D', 'D', 'R', 'G'};
  static constexpr std::uint32_t kFormat = 1;

  std::array<char, 4> magic;
  std::uint32_t format;
  Position position;
  std::uint64_t checksum;

  std::uint64_t expected_checksum() const {
    return XXH3_64bits(this, offsetof(StoredState, checksum));
  }
};
static_assert(sizeof(StoredState) == 64);

}  // namespace

std::uint64_t lane(std::string_view name) { return XXH3_64bits(name.data(), name.size()); }

detail::Draw detail::take_draw(Generator& generator) {
  const Position position = position_of(generator);
  generator.seek(generator.step(), generator.draws() + 1);
  const XXH128_hash_t hash = XXH3_128bits(position.data(), sizeof(position));
  return {.key = hash.low64, .nonce = hash.high64};
}

Generator::result_type Generator::operator()() {
  const detail::PhiloxBlock words = detail::take_draw(*this).block(0);
  return detail::join_words(words[0], words[1]);
}

double Generator::uniform() {
  return detail::unit<double>(detail::take_draw(*this).block(0).data());
}

std::int64_t Generator::integer(std::int64_t low, std::int64_t high) {
  if (low >= high) {
    detail::fail("Generator::integer: low must be less than high, but they are ", low, " and ",
                 high);
  }
  std::int64_t value = 0;
  detail::with_integers(
      low, static_cast<std::uint64_t>(high) - static_cast<std::uint64_t>(low),
      [&](const auto& integers) { value = value_at(detail::take_draw(*this), integers, 0); });
  return value;
}

std::vector<std::uint8_t> Generator::state() const {
  StoredState stored{StoredState::kMagic, StoredState::kFormat, position_of(*this), 0};
  stored.checksum = stored.expected_checksum();
  std::vector<std::uint8_t> bytes(sizeof(stored));
  std::memcpy(bytes.data(), &stored, sizeof(stored));
  return bytes;
}

Generator Generator::from_state(std::span<const std::uint8_t> state) {
  constexpr const char* kRemedy = "; pass the bytes of Generator::state(), whole and unchanged";
  StoredState stored{};
  if (!state.empty()) {
    std::memcpy(&stored, state.data(), std::min(state.size(), sizeof(stored)));
  }
  if (stored.magic != StoredState::kMagic) {
    detail::fail("Generator::from_state: these bytes are not a generator's state", kRemedy);
  }
  if (stored.format > StoredState::kFormat) {
    detail::fail("Generator::from_state: the state has format ", stored.format,
                 ", and this detddp reads up to ", StoredState::kFormat,
                 "; it is damaged, or needs a newer detddp");
  }
  if (state.size() != sizeof(stored)) {
    detail::fail("Generator::from_state: expected ", sizeof(stored), " bytes, but got ",
                 state.size(), kRemedy);
  }
  if (stored.checksum != stored.expected_checksum()) {
    detail::fail("Generator::from_state: the checksum does not match, so the state is damaged",
                 kRemedy);
  }
  const auto [seed, rank, thread, epoch, step, draws] = stored.position;
  Generator generator(StreamKey{seed, rank, thread, epoch});
  generator.seek(step, draws);
  return generator;
}

}  // namespace detddp
