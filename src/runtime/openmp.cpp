#include "runtime/openmp.h"

#include <dlfcn.h>

#include "support/error.h"

namespace detddp::detail {
namespace {

template <typename Function>
Function* loaded(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

}  // namespace

void set_openmp_threads(int threads) {
  static auto* const set = loaded<void(int)>("omp_set_num_threads");
  if (set != nullptr) {
    set(threads);
  }
}

bool exchange_openmp_dynamic(bool dynamic) {
  static auto* const get = loaded<int()>("omp_get_dynamic");
  static auto* const set = loaded<void(int)>("omp_set_dynamic");
  if (get == nullptr || set == nullptr) {
    return false;
  }
  const bool earlier = get() != 0;
  set(dynamic ? 1 : 0);
  return earlier;
}

int exchange_mkl_threads(int threads) {
  static auto* const exchange = loaded<int(int)>("MKL_Set_Num_Threads_Local");
  return exchange != nullptr ? exchange(threads) : 0;
}

void check_openmp_limits(std::int64_t threads) {
  const auto check = [&](const char* getter, const char* name, std::int64_t needed) {
    if (auto* const get = loaded<int()>(getter); get != nullptr && get() < needed) {
      fail("Job: intra_op_threads is ", threads, ", but ", name, "=", get(),
           " allows fewer, which changes the bits; unset the variable");
    }
  };
  check("omp_get_thread_limit", "OMP_THREAD_LIMIT", threads);
  check("omp_get_max_active_levels", "OMP_MAX_ACTIVE_LEVELS", threads > 1 ? 1 : 0);
}

}  // namespace detddp::detail
