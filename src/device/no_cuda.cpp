#include "device/accelerator.h"

namespace detddp::detail {

Accelerator*& accelerator() {
  static Accelerator* none = nullptr;
  return none;
}

}  // namespace detddp::detail
