// libFuzzer's entry point. FUZZ_TRACES picks the trace reader; see scripts/fuzz.sh.

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "fuzz/readers.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chooses the name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const bool traces = std::getenv("FUZZ_TRACES") != nullptr;
  static const std::string other =
      (std::ostringstream()
       << std::ifstream(DETDDP_SOURCE_DIR "/tests/fixtures/format-1.jsonl").rdbuf())
          .str();
  if (traces) {
    detddp::test::read_as_trace({data, size}, other);
  } else {
    detddp::test::read_as_checkpoint({data, size}, /*mend_checksum=*/true);
  }
  return 0;
}
