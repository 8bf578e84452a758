#pragma once

#include <ATen/record_function.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "support/file.h"

namespace detddp::detail {

/// The line of a log at which its replica made a collective with the others.
inline constexpr std::string_view kCollectiveLine = "collective";

/// While it lives, LibTorch reports its operators to the thread's `OperatorLog`. That slows them.
class OperatorObserver {
 public:
  OperatorObserver();
  ~OperatorObserver() { at::removeCallback(handle_); }
  OperatorObserver(const OperatorObserver&) = delete;
  OperatorObserver& operator=(const OperatorObserver&) = delete;

 private:
  at::CallbackHandle handle_;
};

/// While it lives, each operator that this thread's code calls adds a line to a file: the digest of
/// its results, and its name. The operators that it calls in turn add none.
class OperatorLog {
 public:
  /// Without a file, it keeps this thread's operators out of an outer log.
  explicit OperatorLog(const std::optional<std::filesystem::path>& file = {},
                       bool only_in_place = false);
  ~OperatorLog();
  OperatorLog(const OperatorLog&) = delete;
  OperatorLog& operator=(const OperatorLog&) = delete;

  /// Adds `kCollectiveLine` to this thread's log, if it has one.
  static void note_collective();

 private:
  friend class OperatorObserver;

  void begin(const at::RecordFunction& call);
  void end(const at::RecordFunction& call);

  std::optional<File> file_;
  bool only_in_place_;
  OperatorLog* outer_;
  int depth_ = 0;
  std::string backward_node_;
};

}  // namespace detddp::detail
