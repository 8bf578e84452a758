#pragma once

// The calling thread's OpenMP and MKL settings. They are looked up at run time, to reach whichever
// libraries this LibTorch was linked with.

#include <cstdint>

namespace detddp::detail {

void set_openmp_threads(int threads);
/// Each returns the earlier value. With `dynamic`, OpenMP starts fewer threads on a busy machine.
bool exchange_openmp_dynamic(bool dynamic);
int exchange_mkl_threads(int threads);

/// Throws `Error` if a variable keeps OpenMP from starting this many threads.
void check_openmp_limits(std::int64_t threads);

}  // namespace detddp::detail
