#pragma once

// ATen and MKL each choose their kernels once in a process, at their first use.

#include <string>

namespace detddp::detail {

/// Makes both choose kernels that every x86-64 processor with AVX2 and FMA runs alike, for the rest
/// of the process. Throws `Error` if this processor or LibTorch cannot, or it is too late.
void pin_kernel_choice();

/// Whether that has been done.
bool kernel_choice_is_pinned();

}  // namespace detddp::detail
