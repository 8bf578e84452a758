#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/sandbox.h"

namespace detddp::cli {

struct Command {
  std::vector<std::string> arguments;
  std::int64_t processes = 1;
  /// Added to each process's environment.
  std::map<std::string, std::string> variables;
  /// A file for the processes' standard output and error. By default they share this program's.
  std::optional<std::string> log;
  /// All the processes enter it, if there is one.
  const Sandbox* sandbox = nullptr;
};

/// The job ended after this program had forwarded SIGTERM or SIGINT to it.
struct Interrupted : std::exception {
  explicit Interrupted(int number) : signal(number) {}
  int signal;
};

/// Runs the command as one job of local processes, and forwards signals to them. If one fails, it
/// ends the others and throws `Error` or `Interrupted`. Either way none is left, even if this
/// program is killed.
void run_job(const Command& command);

}  // namespace detddp::cli
