#pragma once

#include <cstddef>
#include <istream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/json.h"
#include "trace/trace.h"

namespace detddp::cli {

inline constexpr std::size_t kMaxTraceLine = std::size_t{64} << 20;

/// What a trace has said so far about its run.
struct RunFacts {
  /// By kind ("recipe", "environment" or "layout"), then by name.
  std::map<std::string, std::map<std::string, std::string>> by_kind;
  std::vector<std::string> notices;
};

/// Reads a trace one line at a time. Throws `Error`, naming the line, on anything that is not a
/// trace, except for a last line that a crash cut short.
class TraceReader {
 public:
  /// `name` is for messages.
  TraceReader(std::istream& input, std::string name);

  /// Nothing after the last call.
  std::optional<detail::CallRecord> next();

  const std::string& name() const { return name_; }
  const RunFacts& facts() const { return facts_; }
  bool was_cut_off() const { return cut_off_; }

 private:
  std::optional<detail::Json> next_object();
  void take_facts(const detail::Json& line);
  [[noreturn]] void refuse(const std::string& fault) const;

  std::istream* input_;
  std::string name_;
  std::size_t line_ = 0;
  RunFacts facts_;
  bool cut_off_ = false;
};

}  // namespace detddp::cli
