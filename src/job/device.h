#pragma once

#include <c10/core/Device.h>

namespace detddp::detail {

/// The device of this kind that the process computes on. Throws `Error` if there is none.
c10::Device open_device(c10::DeviceType kind);

}  // namespace detddp::detail
