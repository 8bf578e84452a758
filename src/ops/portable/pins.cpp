#include "ops/portable/pins.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <dlfcn.h>
#include <hwy/targets.h>

#include <atomic>

#include "support/error.h"
#include "support/variables.h"

namespace detddp::detail {
namespace {

constexpr const char* kLevel = "Job: level Portable ";
constexpr const char* kStartEarlier =
    "; make the Job before any tensor, static ones too, or start the program with "
    "ATEN_CPU_CAPABILITY=avx2 and MKL_CBWR=COMPATIBLE";

std::atomic<bool> pinned = false;

void pin_aten() {
  const ScopedVariable capability("ATEN_CPU_CAPABILITY", "avx2");
  if (const std::string chosen = at::get_cpu_capability(); chosen != "AVX2") {
    fail(kLevel, "comes too late: LibTorch has already chosen its ", chosen, " kernels",
         kStartEarlier);
  }
}

// MKL's other reproducible branches still differ between Intel's processors and AMD's.
void pin_mkl() {
  constexpr int kBranch = 1;
  constexpr int kCompatible = 3;
  const auto find = [](const char* name, const char* other_name) {
    void* symbol = dlsym(RTLD_DEFAULT, name);
    return reinterpret_cast<int (*)(int)>(symbol != nullptr ? symbol
                                                            : dlsym(RTLD_DEFAULT, other_name));
  };
  // A LibTorch that links MKL statically exports only the second name.
  auto* const get = find("MKL_CBWR_Get", "mkl_serv_cbwr_get");
  if (get == nullptr) {
    fail(kLevel, "needs a LibTorch built with MKL, whose kernels it can pin; use the makers' own ",
         "package or conda-forge's cpu_mkl one, or level Standard");
  }
  const ScopedVariable branch("MKL_CBWR", "COMPATIBLE");
  if (get(kBranch) != kCompatible) {
    fail(kLevel, "comes too late: MKL has already chosen its kernels", kStartEarlier);
  }
}

}  // namespace

void pin_kernel_choice() {
  // Highway's AVX2 target includes FMA.
  if ((hwy::SupportedTargets() & HWY_AVX2) == 0) {
    fail(kLevel, "needs an x86-64 processor with AVX2 and FMA, and this one lacks them; use ",
         "another machine, or level Standard");
  }
  pin_aten();
  pin_mkl();
  pinned = true;
}

bool kernel_choice_is_pinned() { return pinned; }

}  // namespace detddp::detail
