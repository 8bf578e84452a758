#pragma once

// The index of a model whose weights are split over several safetensors files.

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

namespace detddp::detail {

/// Each tensor's file, relative to the index.
using WeightIndex = std::map<std::string, std::filesystem::path>;

/// Throws `Error`, naming `path`, unless `text` is an index whose files lie in its own folder.
WeightIndex parse_weight_index(std::string_view text, const std::filesystem::path& path);
WeightIndex read_weight_index(const std::filesystem::path& path);

}  // namespace detddp::detail
