#pragma once

#include <detddp/job.h>

#include <vector>

#include "distributed/process_group.h"

namespace detddp::detail {

/// Throws `Error` unless the kind of device, and each GPU that the options name, is there.
void check_devices(const JobOptions& options);

/// The CPU, or this process's share of its host's GPUs, at most one for each of its replicas. Every
/// process calls it. Throws `Error` unless all the job's GPUs are of one model.
std::vector<c10::Device> choose_devices(const JobOptions& options, ProcessGroup& group);

/// By process: its host, as NCCL tells hosts apart. Every process calls it.
std::vector<std::string> gather_hosts(ProcessGroup& group);

/// How often one of these has had no memory for a tensor, since the process began. 0 for the CPU.
std::int64_t failed_allocations(const std::vector<c10::Device>& devices);

}  // namespace detddp::detail
