#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace detddp::detail {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// One that runs beside the current one, and ahead of it when both have work.
inline c10::Stream side_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type())
      .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

/// Later work on `waiter` starts after what `other` has now. The host does not wait.
inline void order_after(c10::Stream waiter, c10::Stream other) {
  c10::Event event(other.device_type());
  event.record(other);
  event.block(waiter);
}

}  // namespace detddp::detail
