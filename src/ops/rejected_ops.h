#pragma once

// LibTorch's error for an operator with no deterministic kernel only advises to turn determinism
// off. These name a way round in its place.

#include <optional>
#include <string>
#include <string_view>

namespace detddp::detail {

/// Our words for that error. Nothing if `message` is another's.
std::optional<std::string> explain_rejection(std::string_view message);

/// Once: makes a GPU's operators throw in those words, also outside a replica.
void install_rejection_messages();

}  // namespace detddp::detail
