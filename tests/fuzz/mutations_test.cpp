#include <random>

#include "fuzz/readers.h"
#include "support/checks.h"
#include "support/programs.h"

namespace detddp::test {
namespace {

std::string mutated(std::string bytes, std::mt19937& random) {
  constexpr std::string_view kTelling = "0129-e.,:\"{}[]\\\n";
  const std::size_t at = random() % bytes.size();
  switch (random() % 5) {
    case 0:
      return bytes.substr(0, at);
    case 1:
      return bytes.erase(at, 1 + (random() % 40));
    case 2:
      return bytes.insert(at, bytes.substr(random() % bytes.size(), 1 + (random() % 40)));
    case 3:
      return bytes.replace(at, 1, 1, kTelling[random() % kTelling.size()]);
    default:
      return bytes.replace(at, 1, 1, static_cast<char>(bytes[at] ^ (1 << (random() % 8))));
  }
}

TEST(Mutations, EveryChangeToACheckpointIsRefusedAndNoneCrashesBehindTheChecksum) {
  const std::string whole = read_file(DETDDP_SOURCE_DIR "/tests/fixtures/format-1.safetensors");
  std::mt19937 random(1);
  int past_the_checksum = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const std::string bytes = mutated(whole, random);
    ASSERT_EQ(read_as_checkpoint(bytes, false), bytes == whole) << trial;
    past_the_checksum += read_as_checkpoint(bytes, true) ? 1 : 0;
  }
  EXPECT_GT(past_the_checksum, 100);
}

TEST(Mutations, AChangedTraceIsReadOrRefused) {
  const std::string whole = read_file(DETDDP_SOURCE_DIR "/tests/fixtures/format-1.jsonl");
  std::mt19937 random(2);
  int accepted = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    accepted += read_as_trace(mutated(whole, random), whole) ? 1 : 0;
  }
  EXPECT_GT(accepted, 300);
  EXPECT_LT(accepted, 2700);
  EXPECT_FALSE(read_as_trace(
      whole.substr(0, whole.find('\n') + 1) + std::string(1 << 20, '[') + "\n", whole));
}

TEST(Mutations, AChangedIndexOrIdxFileIsReadOrRefused) {
  std::mt19937 random(3);
  for (const auto& [seed, read] :
       {std::pair("index/model.json", &read_as_index), {"idx/table", &read_as_idx}}) {
    const std::string whole = read_file(std::string(DETDDP_SOURCE_DIR "/tests/fuzz/seeds/") + seed);
    int accepted = 0;
    for (int trial = 0; trial < 2000; ++trial) {
      accepted += read(mutated(whole, random)) ? 1 : 0;
    }
    EXPECT_GT(accepted, 100) << seed;
    EXPECT_LT(accepted, 1900) << seed;
  }
}

}  // namespace
}  // namespace detddp::test
