#include "job/thread_modes.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <dlfcn.h>

namespace detddp::detail {
namespace {

// Looked up at run time, to reach whichever OpenMP and MKL this LibTorch was linked with.
template <typename Function>
Function* loaded(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

void set_openmp_threads(int threads) {
  static auto* const set = loaded<void(int)>("omp_set_num_threads");
  if (set != nullptr) {
    set(threads);
  }
}

int exchange_mkl_threads(int threads) {
  static auto* const exchange = loaded<int(int)>("MKL_Set_Num_Threads_Local");
  return exchange != nullptr ? exchange(threads) : 0;
}

}  // namespace

// get_num_threads also runs LibTorch's lazy set-up of the thread, which would undo the pin.
IntraOpPin::IntraOpPin(std::int64_t threads) : outer_openmp_(at::get_num_threads()) {
  set_openmp_threads(static_cast<int>(threads));
  outer_mkl_ = exchange_mkl_threads(static_cast<int>(threads));
}

IntraOpPin::~IntraOpPin() {
  set_openmp_threads(outer_openmp_);
  exchange_mkl_threads(outer_mkl_);
}

ThreadModes::ThreadModes(std::int64_t intra_op_threads) : intra_op_threads_(intra_op_threads) {
  std::fegetenv(&floating_point_);
}

ThreadModes::Guard::Guard(const ThreadModes& modes)
    : state_(modes.state_),
      pin_(modes.intra_op_threads_),
      outer_autocast_cache_(at::autocast::is_autocast_cache_enabled()) {
  std::fegetenv(&outer_floating_point_);
  std::fesetenv(&modes.floating_point_);
  // All threads share that cache, so another thread's timing would decide what it holds.
  at::autocast::set_autocast_cache_enabled(false);
}

ThreadModes::Guard::~Guard() {
  at::autocast::set_autocast_cache_enabled(outer_autocast_cache_);
  std::fesetenv(&outer_floating_point_);
}

}  // namespace detddp::detail
