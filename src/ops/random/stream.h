#pragma once

#include <detddp/generator.h>

#include "kernels/philox.h"

namespace detddp::detail {

/// The draw at the generator's position, which moves on by one.
Draw take_draw(Generator& generator);

/// The generator of this thread's innermost scope, or null.
Generator* scoped_generator() noexcept;

}  // namespace detddp::detail
