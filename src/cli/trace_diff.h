#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/trace_reader.h"

namespace detddp::cli {

/// A value in each of two runs.
struct Difference {
  std::string name;
  std::array<std::string, 2> values;
};

/// The first point at which two runs diverge.
struct Divergence {
  /// The first run's.
  detail::CallRecord record;
  /// "call" if the runs made different calls.
  std::string stage;
  /// Named by rank or tensor, lowest first.
  std::vector<Difference> differences;

  bool is_by_rank() const;
  /// Such as "step 3, input, rank 2".
  std::string where() const;
  /// The value of DETDDP_TRACE_OPERATORS that would show the operators behind it.
  std::string operators_place() const;
};

struct TraceDiff {
  std::array<std::string, 2> names;
  std::array<RunFacts, 2> facts;
  /// Calls that both made alike.
  std::int64_t same_calls = 0;
  bool saw_gradients = false;
  bool lengths_differ = false;
  std::optional<Divergence> divergence;
  /// Why not all calls were compared, if they were not.
  std::vector<std::string> remarks;

  detail::Json json() const;
  std::string text() const;
};

/// Compares from the first call that both have, until they diverge or one ends. Throws `Error` if
/// they have no call in common.
TraceDiff diff_traces(TraceReader& first, TraceReader& second);

/// A folder stands for its newest run, which has a file for each job that the program made.
TraceDiff diff_traces(const std::filesystem::path& first, const std::filesystem::path& second);

}  // namespace detddp::cli
