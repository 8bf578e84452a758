#include <fmt/format.h>

#include <filesystem>
#include <iostream>

#include "cli/commands.h"
#include "distributed/launch.h"
#include "support/error.h"
#include "support/json.h"
#include "support/variables.h"
#include "trace/environment.h"

namespace detddp::cli {
namespace {

using detail::concat;
using detail::variable;

std::vector<std::string> find_warnings() {
  std::vector<std::string> warnings;
  const auto warn_of = [&](const char* name, const char* effect) {
    if (const auto value = variable(name)) {
      warnings.push_back(concat(name, "=", *value, " ", effect));
    }
  };
  constexpr const char* kPicksKernels =
      "may pick other kernels, and so other bits; set it alike for every run, or unset it";
  warn_of("ATEN_CPU_CAPABILITY", kPicksKernels);
  for (const char* name : detail::kKernelVariables) {
    warn_of(name, kPicksKernels);
  }
  for (const char* name : detail::kGpuKernelVariables) {
    warn_of(name, kPicksKernels);
  }
  warn_of("PYTORCH_TUNABLEOP_ENABLED", "may pick kernels by timing, which a Job refuses; unset it");
  for (const char* name : {"OMP_DYNAMIC", "OMP_THREAD_LIMIT", "MKL_DOMAIN_NUM_THREADS"}) {
    warn_of(name, "may override the recipe's intra-op threads; unset it");
  }
  warn_of("LD_PRELOAD",
          "may replace the maths libraries, which the record does not show; use it alike for every "
          "run");
  warn_of("DETDDP_STOP_AFTER", "ends every run early; unset it");
  warn_of("DETDDP_CHECKPOINT_FOLDER", "sends every checkpoint there; unset it");
  try {
    detail::read_launch();
  } catch (const Error& error) {
    warnings.emplace_back(error.what());
  }
  if (std::filesystem::exists("/sys/devices/cpu_atom") &&
      std::filesystem::exists("/sys/devices/cpu_core")) {
    warnings.emplace_back(
        "this processor has two kinds of core, and libraries may tune for the one they start on; "
        "pin runs to one kind with taskset");
  }
  return warnings;
}

}  // namespace

void print_environment(bool as_json) {
  const detail::Fields fields = detail::environment_fields(
      Level::Standard, available_gpus() > 0 ? c10::Device(c10::kCUDA, 0) : c10::kCPU);
  const std::vector<std::string> warnings = find_warnings();
  if (as_json) {
    detail::Json report = {{"warnings", warnings}};
    for (const auto& [name, value] : fields) {
      report["environment"][name] = value;
    }
    std::cout << detail::to_line(report);
    return;
  }
  for (const auto& [name, value] : fields) {
    std::cout << fmt::format("{:<34}{}\n", name, value);
  }
  for (const std::string& warning : warnings) {
    std::cout << "warning: " << warning << '\n';
  }
}

}  // namespace detddp::cli
