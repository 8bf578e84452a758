#pragma once

#include "support/fields.h"

namespace detddp::detail {

/// The facts about this machine and its libraries that the bits may depend on.
Fields environment_fields();

}  // namespace detddp::detail
