#include "fuzz/readers.h"

#include <detddp/error.h>
#include <sys/mman.h>
#include <unistd.h>

#include <sstream>

#include "checkpoint/file_layout.h"
#include "checkpoint/safetensors_file.h"
#include "checkpoint/weight_index.h"
#include "cli/trace_diff.h"
#include "trace/hasher.h"
#include "train_images/idx_file.h"

namespace detddp::test {
namespace {

std::filesystem::path file_with(const std::string& bytes) {
  static const int file = memfd_create("input", MFD_CLOEXEC);
  if (ftruncate(file, 0) != 0 || pwrite(file, bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    throw std::logic_error("cannot write to a file in memory");
  }
  return "/proc/self/fd/" + std::to_string(file);
}

}  // namespace

bool read_as_checkpoint(std::string bytes, bool mend_checksum) {
  constexpr std::size_t kDigitsAt = 8 + detail::kHeaderStart.size();
  if (mend_checksum && bytes.size() >= kDigitsAt + detail::kChecksumDigits) {
    bytes.replace(kDigitsAt, detail::kChecksumDigits, detail::kChecksumDigits, '0');
    bytes.replace(kDigitsAt, detail::kChecksumDigits,
                  detail::Hasher().bytes(std::as_bytes(std::span(bytes))).hex());
  }
  try {
    const detail::SafetensorsFile file(file_with(bytes));
    for (const auto& entry : file.entries()) {
      file.read(entry);
    }
    file.verify();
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

bool read_as_idx(const std::string& bytes) {
  const std::filesystem::path file = file_with(bytes);
  return std::ranges::any_of(std::array{examples::read_idx_images, examples::read_idx_labels},
                             [&](const auto& read) {
                               try {
                                 return read(file).defined();
                               } catch (const std::runtime_error&) {
                                 return false;
                               }
                             });
}

bool read_as_index(const std::string& bytes) {
  try {
    for (const auto& entry : detail::parse_weight_index(bytes, "index")) {
      if (!("/folder" / entry.second).lexically_normal().native().starts_with("/folder/")) {
        throw std::logic_error("the index reaches " + entry.second.string());
      }
    }
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace detddp::test
