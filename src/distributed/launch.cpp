#include "distributed/launch.h"

#include <fcntl.h>
#include <unistd.h>

#include "distributed/loopback.h"
#include "support/error.h"
#include "support/variables.h"

namespace detddp::detail {
namespace {

/// The names of a launcher's variables.
struct Launcher {
  const char* process;
  const char* processes;
  const char* local_processes;
};

constexpr Launcher kTorch{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"};
constexpr Launcher kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                            "OMPI_COMM_WORLD_LOCAL_SIZE"};
// MPICH, Intel MPI and MVAPICH.
constexpr Launcher kHydra{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"};
// Not SLURM_NTASKS: a batch script has that too, and a program it starts without srun is alone.
constexpr Launcher kSlurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"};

bool is_set(const Launcher& launcher) {
  return variable(launcher.process) || variable(launcher.processes);
}

bool has_terminal() {
  const int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC);
  return terminal >= 0 && close(terminal) == 0;
}

// `srun --pty -n 4 bash` is task 0 of four, but what the user types there runs once. A further
// srun from that shell inherits SLURM_PTY_PORT, and is told apart by having no terminal.
bool is_in_interactive_step() {
  return variable("SLURM_PTY_PORT") && variable(kSlurm.process) == "0" &&
         variable("SLURM_TASK_PID") != std::to_string(getpid()) &&
         (has_terminal() || !variable("MASTER_ADDR"));
}

// MPI comes first, because inside an allocation it starts its daemons with srun.
const Launcher* find_cluster_launcher() {
  if (is_set(kOpenMpi)) {
    return &kOpenMpi;
  }
  // `srun --mpi=pmi2` sets Hydra's first two variables as well.
  if (is_set(kHydra) && (variable(kHydra.local_processes) || !variable("SLURM_PTY_PORT"))) {
    return &kHydra;
  }
  return variable(kSlurm.processes) && !is_in_interactive_step() ? &kSlurm : nullptr;
}

// Under a cluster's launcher, RANK and WORLD_SIZE may be left over from a profile or an image. They
// count if an inner launcher set them, or if they join several launches into a larger job.
const Launcher* find_launcher() {
  const Launcher* cluster = find_cluster_launcher();
  if (cluster == nullptr) {
    return is_set(kTorch) ? &kTorch : nullptr;
  }
  if (!variable(kTorch.process) || !variable(kTorch.processes)) {
    return cluster;
  }
  const bool inner = variable("TORCHELASTIC_RUN_ID") || variable("DETDDP_STORE_FILE");
  const auto size = [](const Launcher& launcher) {
    return integer_variable(launcher.processes, 1, kMaxProcesses);
  };
  return inner || size(kTorch) > size(*cluster) ? &kTorch : cluster;
}

[[noreturn]] void fail_half_set(const char* present, const char* absent) {
  fail("Job: the variable ", present, " is set, but ", absent,
       " is not; set both, or neither to run as one process");
}

void read_loopback(Launch& launch, bool on_several_hosts) {
  const auto address = loopback_address(launch.host);
  if (!address) {
    return;
  }
  if (!is_loopback_everywhere(launch.host)) {
    // This host's own name, which the other hosts resolve to its real address.
    if (on_several_hosts || variable("GLOO_SOCKET_IFNAME").value_or("lo") != "lo") {
      return;
    }
  } else if (on_several_hosts && launch.process_0_serves_store) {
    fail("Job: MASTER_ADDR is ", launch.host,
         ", but the launcher has placed the processes on several hosts, and each would look on "
         "itself; set MASTER_ADDR to the name of the host of process 0");
  }
  launch.on_one_host = launch.host_is_loopback = true;
  if (launch.process_0_serves_store) {
    launch.host = *address;
  }
}

void read_store(Launch& launch, bool on_several_hosts) {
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
         " is not set; set MASTER_ADDR to the host of process 0, and MASTER_PORT to a free port; "
         "to run each by itself, start it with `detddp run -n 1`");
  }
  launch.host = *host;
  launch.port = static_cast<std::uint16_t>(*port);
  launch.process_0_serves_store = variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  read_loopback(launch, on_several_hosts);
}

}  // namespace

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
  const auto local_processes = variable(launcher->local_processes);
  launch.on_one_host = local_processes == std::to_string(*processes);
  if (launch.processes > 1) {
    // Slurm's count is absent where srun sets Hydra's variables.
    const bool by_slurm = launcher != &kTorch && !local_processes &&
                          variable(kSlurm.processes) == std::to_string(*processes);
    read_store(launch, by_slurm ? variable("SLURM_STEP_NUM_NODES").value_or("1") != "1"
                                : local_processes && !launch.on_one_host);
  }
  return launch;
}

}  // namespace detddp::detail
