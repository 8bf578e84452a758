#include "cli/operator_diff.h"

#include <algorithm>
#include <fstream>
#include <vector>

#include "support/error.h"

namespace detddp::cli {
namespace {

namespace fs = std::filesystem;

// A line is a digest, a space and a name.
std::string name_in(const std::string& line) {
  return line.empty() ? "no operator" : line.substr(line.find(' ') + 1);
}

std::string compare_logs(const fs::path& first, const fs::path& second) {
  std::ifstream a(first);
  std::ifstream b(second);
  for (std::int64_t number = 1; a || b; ++number) {
    std::string in_a;
    std::string in_b;
    std::getline(a, in_a);
    std::getline(b, in_b);
    if (in_a != in_b) {
      const std::string other =
          name_in(in_a) == name_in(in_b) ? "" : ", where the other run has " + name_in(in_b);
      return detail::concat(name_in(in_a), ", operator ", number, " of ", first.filename().string(),
                            other);
    }
  }
  return {};
}

}  // namespace

std::string first_differing_operator(const fs::path& first, const fs::path& second) {
  std::vector<std::string> logs;
  std::error_code none_were_written;
  for (const fs::directory_entry& entry :
       fs::directory_iterator(first / "operators", none_were_written)) {
    if (fs::exists(second / "operators" / entry.path().filename())) {
      logs.push_back(entry.path().filename());
    }
  }
  // By length first, so that rank 2 comes before rank 10.
  std::ranges::sort(logs, {}, [](const std::string& name) { return std::pair(name.size(), name); });
  for (const std::string& log : logs) {
    if (std::string found = compare_logs(first / "operators" / log, second / "operators" / log);
        !found.empty()) {
      return found;
    }
  }
  return {};
}

}  // namespace detddp::cli
