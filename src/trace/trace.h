#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "support/fields.h"
#include "support/file.h"
#include "trace/operator_log.h"

namespace detddp::detail {

inline constexpr std::int64_t kTraceFormat = 1;
/// An empty file beside the traces, which says that the run was stopped or killed on request.
inline constexpr const char* kStoppedFile = "stopped";
/// Under `verify`: the number of training calls before each save that another followed, one to a
/// line.
inline constexpr const char* kSavesFile = "saves";

/// One call of a model, as one line of a trace. See docs/formats.md.
struct CallRecord {
  using Digests = std::map<std::string, std::string>;

  std::string call;
  std::string model;
  std::int64_t step = 0;
  std::int64_t evaluations = 0;
  std::int64_t epoch = 0;
  std::int64_t batch = 0;

  /// By stage, such as "weights" or "input", then by tensor name or rank.
  std::map<std::string, Digests> stages;

  // The values of DETDDP_TRACE_OPERATORS that ask for the operators which lead to this record.
  std::string place_of_weights() const { return "before/" + model + "/" + std::to_string(step); }
  std::string place_of_input() const {
    return "loader/" + std::to_string(epoch) + "/" + std::to_string(batch);
  }
  std::string place_of_replicas() const {
    return call + "/" + model + "/" + std::to_string(step) + "/" + std::to_string(evaluations);
  }
};

/// The traces in a folder, oldest first.
std::vector<std::filesystem::path> traces_in(const std::filesystem::path& folder);

/// A job's trace. Every process has one, and only process 0's writes lines. Thread-safe.
class Trace {
 public:
  /// Starts a new file in `folder`, and leaves earlier ones alone. `layout` has the field "job".
  Trace(const std::filesystem::path& folder, bool writes, const Fields& recipe,
        const Fields& environment, const Fields& layout);

  bool writes() const { return file_.has_value(); }

  /// Facts that were not known at the start. `kind` is "recipe" or "layout".
  void add_facts(const char* kind, const std::string& owner, const Fields& fields);
  void add_notice(const std::string& text);
  void add_call(const CallRecord& record);
  void mark_stopped() const;
  void mark_saved(std::int64_t calls) const;

  bool logs_operators() const { return observer_.has_value(); }
  /// Where `who` should log its operators, if those of this `place` were asked for.
  std::optional<std::filesystem::path> operator_file(const std::string& place,
                                                     const std::string& who) const;

  /// The log of the job's thread from one call to the next, in which the optimizer runs.
  std::optional<OperatorLog> between_calls;

 private:
  void write(const std::string& line);

  std::filesystem::path folder_;
  std::string job_;
  std::optional<std::string> operators_place_;
  std::optional<OperatorObserver> observer_;
  std::mutex mutex_;
  std::optional<File> file_;
};

}  // namespace detddp::detail
