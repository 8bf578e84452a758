#pragma once

#include <filesystem>
#include <string>

namespace detddp::cli {

/// Names the first operator whose results differ in the logs under two trace folders, or returns
/// an empty string if there is none.
std::string first_differing_operator(const std::filesystem::path& first,
                                     const std::filesystem::path& second);

}  // namespace detddp::cli
