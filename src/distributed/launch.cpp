#include "distributed/launch.h"

#include <array>

#include "support/error.h"
#include "support/variables.h"

namespace detddp::detail {
namespace {

struct Launcher {
  const char* process;
  const char* processes;
  const char* local_processes;
};

constexpr Launcher kTorch{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"};
constexpr Launcher kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                            "OMPI_COMM_WORLD_LOCAL_SIZE"};
// Not SLURM_NTASKS: a batch script has that too, and a program it starts without srun is alone.
constexpr Launcher kSlurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"};

const Launcher* find_launcher() {
  for (const Launcher* launcher : {&kTorch, &kOpenMpi}) {
    if (variable(launcher->process) || variable(launcher->processes)) {
      return launcher;
    }
  }
  return variable(kSlurm.processes) ? &kSlurm : nullptr;
}

[[noreturn]] void fail_half_set(const char* present, const char* absent) {
  fail("Job: the variable ", present, " is set, but ", absent,
       " is not; set both, or neither to run as one process");
}

void read_store(Launch& launch) {
  launch.store_file = variable("DETDDP_STORE_FILE");
  if (launch.store_file) {
    launch.on_one_host = true;
    return;
  }
  const auto host = variable("MASTER_ADDR");
  const auto port = integer_variable("MASTER_PORT", 1, 65535);
  if (!host || !port) {
    fail("Job: ", launch.processes, " processes were launched, but the variable ",
         host ? "MASTER_PORT" : "MASTER_ADDR",
         " is not set; set MASTER_ADDR to the host of process 0, and MASTER_PORT to a free port");
  }
  launch.host = *host;
  launch.port = static_cast<std::uint16_t>(*port);
  launch.process_0_serves_store = variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  launch.on_one_host |= is_loopback(launch.host);
}

}  // namespace

bool is_loopback(const std::string& host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

Launch read_launch() {
  const auto local_rank = integer_variable("LOCAL_RANK", 0, kMaxProcesses - 1);
  const Launcher* launcher = find_launcher();
  if (launcher == nullptr) {
    if (local_rank.value_or(0) > 0) {
      fail_half_set("LOCAL_RANK", "RANK");
    }
    return {};
  }
  const auto processes = integer_variable(launcher->processes, 1, kMaxProcesses);
  if (!processes) {
    fail_half_set(launcher->process, launcher->processes);
  }
  const auto process = integer_variable(launcher->process, 0, *processes - 1);
  if (!process) {
    fail_half_set(launcher->processes, launcher->process);
  }

  Launch launch{.process = *process, .processes = *processes};
  launch.on_one_host = variable(launcher->local_processes) == std::to_string(*processes);
  if (launch.processes > 1) {
    read_store(launch);
  }
  return launch;
}

}  // namespace detddp::detail
