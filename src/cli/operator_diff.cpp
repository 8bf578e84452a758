#include "cli/operator_diff.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <vector>

#include "support/error.h"
#include "trace/operator_log.h"

namespace detddp::cli {
namespace {

namespace fs = std::filesystem;

// A line is a digest, a space and a name.
std::string name_in(const std::string& line) {
  return line.empty() ? "no operator" : line.substr(line.find(' ') + 1);
}

struct OperatorDifference {
  /// How many the replica had made by then.
  std::int64_t collectives;
  std::string text;
};

std::optional<OperatorDifference> compare_logs(const fs::path& first, const fs::path& second) {
  std::ifstream a(first);
  std::ifstream b(second);
  std::int64_t collectives = 0;
  for (std::int64_t line = 1; a || b; ++line) {
    std::string in_a;
    std::string in_b;
    std::getline(a, in_a);
    std::getline(b, in_b);
    if (in_a != in_b) {
      const std::string other =
          name_in(in_a) == name_in(in_b) ? "" : ", where the other run has " + name_in(in_b);
      return OperatorDifference{
          collectives, detail::concat(name_in(in_a), ", operator ", line - collectives, " of ",
                                      first.filename().string(), other)};
    }
    collectives += in_a == detail::kCollectiveLine ? 1 : 0;
  }
  return std::nullopt;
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
  // A collective spreads one replica's difference to all, so the cause has the fewest before it.
  std::optional<OperatorDifference> earliest;
  for (const std::string& log : logs) {
    auto found = compare_logs(first / "operators" / log, second / "operators" / log);
    if (found && (!earliest || found->collectives < earliest->collectives)) {
      earliest = std::move(found);
    }
  }
  return earliest ? earliest->text : "";
}

}  // namespace detddp::cli
