#include "runtime/thread_modes.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>

#include "runtime/openmp.h"

namespace detddp::detail {

// get_num_threads also runs LibTorch's lazy set-up of the thread, which would undo the pin.
IntraOpPin::IntraOpPin(std::int64_t threads) : outer_openmp_(at::get_num_threads()) {
  set_openmp_threads(static_cast<int>(threads));
  outer_dynamic_ = exchange_openmp_dynamic(false);
  outer_mkl_ = exchange_mkl_threads(static_cast<int>(threads));
}

IntraOpPin::~IntraOpPin() {
  set_openmp_threads(outer_openmp_);
  exchange_openmp_dynamic(outer_dynamic_);
  exchange_mkl_threads(outer_mkl_);
}

KeptModes::KeptModes(std::int64_t intra_op_threads)
    : autograd_(c10::AutogradState::get_tls_state()),
      pin_(intra_op_threads),
      autocast_cache_(at::autocast::is_autocast_cache_enabled()),
      autocast_types_{at::autocast::get_autocast_dtype(at::kCPU),
                      at::autocast::get_autocast_dtype(at::kCUDA)} {
  std::fegetenv(&floating_point_);
  // All threads share that cache, so another thread's timing would decide what it holds.
  at::autocast::set_autocast_cache_enabled(false);
  // A GPU's backward pass would otherwise run on a thread that all its replicas share.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

KeptModes::~KeptModes() {
  at::autocast::set_autocast_cache_enabled(autocast_cache_);
  at::autocast::set_autocast_dtype(at::kCPU, autocast_types_[0]);
  at::autocast::set_autocast_dtype(at::kCUDA, autocast_types_[1]);
  c10::AutogradState::set_tls_state(autograd_);
  std::fesetenv(&floating_point_);
}

ThreadModes::ThreadModes(std::int64_t intra_op_threads) : intra_op_threads_(intra_op_threads) {
  std::fegetenv(&floating_point_);
}

ThreadModes::Guard::Guard(const ThreadModes& modes)
    : state_(modes.state_), kept_(modes.intra_op_threads_) {
  std::fesetenv(&modes.floating_point_);
}

}  // namespace detddp::detail
