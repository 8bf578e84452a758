#pragma once

// The files of a `CheckpointFolder`.

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace detddp::detail {

std::string step_file_name(std::int64_t step);

/// The files whose names are a step's and then `suffix`, by step. None if there is no such folder.
std::map<std::int64_t, std::filesystem::path> step_files(const std::filesystem::path& folder,
                                                         const std::string& suffix = "");

}  // namespace detddp::detail
