#pragma once

#include <string>

#include "support/programs.h"

namespace detddp::test {

inline constexpr const char* kTorchrunNeeds =
    "needs torchrun, ip, and unprivileged network namespaces";

/// The start of a command. torchrun listens on every interface, so it runs where there is only
/// loopback.
inline Arguments torchrun(int processes, int restarts) {
  return {"unshare",
          "--map-root-user",
          "--net",
          "sh",
          "-c",
          R"(PATH=$PATH:/usr/sbin; ip link set lo up && exec "$@")",
          "sh",
          "torchrun",
          "--no-python",
          "--master-addr=127.0.0.1",
          "--max-restarts=" + std::to_string(restarts),
          "--nproc-per-node=" + std::to_string(processes)};
}

inline bool has_torchrun() { return run(torchrun(1, 0) + Arguments{"true"}).status == 0; }

}  // namespace detddp::test
