#include "fuzz/readers.h"

#include <detddp/error.h>
#include <sys/mman.h>
#include <unistd.h>

#include <sstream>

#include "checkpoint/file_layout.h"
#include "checkpoint/snapshot_file.h"
#include "cli/trace_diff.h"
#include "trace/hasher.h"

namespace detddp::test {

bool read_as_checkpoint(std::string bytes, bool mend_checksum) {
  constexpr std::size_t kDigitsAt = 8 + detail::kHeaderStart.size();
  if (mend_checksum && bytes.size() >= kDigitsAt + detail::kChecksumDigits) {
    bytes.replace(kDigitsAt, detail::kChecksumDigits, detail::kChecksumDigits, '0');
    bytes.replace(kDigitsAt, detail::kChecksumDigits,
                  detail::Hasher().bytes(std::as_bytes(std::span(bytes))).hex());
  }
  static const int file = memfd_create("checkpoint", MFD_CLOEXEC);
  if (ftruncate(file, 0) != 0 || pwrite(file, bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    throw std::runtime_error("cannot write to a file in memory");
  }
  try {
    detail::read_snapshot("/proc/self/fd/" + std::to_string(file));
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool read_as_trace(const std::string& bytes, const std::string& other) {
  std::istringstream first(bytes);
  std::istringstream second(other);
  try {
    cli::TraceReader first_reader(first, "first");
    cli::TraceReader second_reader(second, "second");
    const cli::TraceDiff diff = diff_traces(first_reader, second_reader);
    return !diff.text().empty() && !detail::to_line(diff.json()).empty();
  } catch (const Error&) {
    return false;
  }
}

}  // namespace detddp::test
