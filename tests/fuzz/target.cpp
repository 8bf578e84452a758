// libFuzzer's entry point. FUZZ_READER picks the reader; see scripts/fuzz.sh.

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "fuzz/readers.h"

namespace {

// A header, a newline and the data get the header's length, which few mutations would keep right.
std::string with_length(std::string bytes) {
  const std::uint64_t length = bytes.find('\n');
  if (!bytes.starts_with('{') || length == std::string::npos) {
    return bytes;
  }
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) +
         bytes.erase(length, 1);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chooses the name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const char* const chosen = std::getenv("FUZZ_READER");
  static const std::string other =
      (std::ostringstream()
       << std::ifstream(DETDDP_SOURCE_DIR "/tests/fuzz/seeds/trace/run").rdbuf())
          .str();
  const std::string_view reader = chosen != nullptr ? chosen : "";
  const std::string bytes(data, size);
  if (reader == "trace") {
    detddp::test::read_as_trace(bytes, other);
  } else if (reader == "idx") {
    detddp::test::read_as_idx(bytes);
  } else if (reader == "index") {
    detddp::test::read_as_index(bytes);
  } else {
    detddp::test::read_as_checkpoint(with_length(bytes), /*mend_checksum=*/true);
  }
  return 0;
}
