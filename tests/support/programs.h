#pragma once

// Runs the project's programs as a user would.

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "cli/scratch_folder.h"

namespace detddp::test {

using Arguments = std::vector<std::string>;
using Variables = std::map<std::string, std::string>;
using cli::ScratchFolder;

struct Outcome {
  /// The exit status, or 128 plus the signal that ended it.
  int status = 0;
  std::string out;
  std::string err;
  double seconds = 0;

  std::string last_line() const;
};

/// A running program, which is killed with this object.
class Process {
 public:
  explicit Process(const Arguments& arguments, const Variables& variables = {});
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  void signal(int number) const;
  /// Returns whether `text` appeared that often on standard output before the program's end.
  bool wait_for(const std::string& text, int times = 1) const;
  /// Kills the program if it takes minutes, so that a hang is a failure.
  Outcome finish();

 private:
  bool has_ended() const;

  ScratchFolder folder_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  pid_t id_ = -1;
};

inline Outcome run(const Arguments& arguments, const Variables& variables = {}) {
  return Process(arguments, variables).finish();
}

/// The path of one of the programs that this build made.
std::string program(const std::string& name);

/// `detddp run -n processes -- command`
Arguments launched(int processes, const Arguments& command);

/// In a process that a launcher started, returns true. Elsewhere it runs the current test again in
/// this many processes, expects all to pass, and returns false.
bool in_processes(int processes, const Variables& variables = {});

Arguments operator+(Arguments first, const Arguments& second);

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, const std::string& bytes);

}  // namespace detddp::test
