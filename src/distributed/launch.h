#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace detddp::detail {

inline constexpr std::int64_t kMaxProcesses = 4096;

/// What the launcher's variables say about this process.
struct Launch {
  std::int64_t process = 0;
  std::int64_t processes = 1;

  /// A file for the rendezvous of one host's processes, in place of `host` and `port`.
  std::optional<std::string> store_file;
  std::string host;
  std::uint16_t port = 0;
  /// If so, and process 0 serves the store, `host` is numeric.
  bool host_is_loopback = false;
  /// False if the launcher serves the store itself, as torchrun does.
  bool process_0_serves_store = true;
  bool on_one_host = false;
};

/// Reads the variables of the innermost launcher: `detddp run`, torchrun, Open MPI, MPICH or Slurm.
/// With none, the process is alone. Throws `Error` if they are malformed or half set.
Launch read_launch();

}  // namespace detddp::detail
