#pragma once

namespace detddp::detail {

/// Makes `get_state` and `set_state` of LibTorch's default CPU generator also save and restore the
/// calling thread's stream. Outside a `RandomScope` they stay as they were.
void install_default_generator() noexcept;

}  // namespace detddp::detail
