#include "job/device.h"
#include "support/error.h"

namespace detddp::detail {

c10::Device open_device(c10::DeviceType kind) {
  if (kind != c10::DeviceType::CPU) {
    fail("Job: the device ", kind, " was asked for, but this detddp computes on the CPU only; ",
         "leave JobOptions::device at its default");
  }
  return kind;
}

}  // namespace detddp::detail
