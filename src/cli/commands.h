#pragma once

// The subcommands that report. Each prints on standard output and returns whether all was the same.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/sandbox.h"

namespace detddp::cli {

/// Two traces, or two checkpoints.
bool diff(const std::filesystem::path& first, const std::filesystem::path& second, bool as_json);

/// Runs the program under several layouts and across a kill, for at most `steps` steps.
bool verify(const std::vector<std::string>& arguments, std::optional<std::int64_t> steps,
            std::optional<Sandbox::Kind> sandbox);

/// A checkpoint, the latest in a folder, or any safetensors file.
void show(const std::filesystem::path& path, bool as_json);

void print_environment(bool as_json);

}  // namespace detddp::cli
