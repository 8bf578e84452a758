#pragma once

#include <filesystem>
#include <string>

namespace examples {

/// The file's text as UTF-8 with no byte-order mark, and with every line ending in "\n". It may be
/// UTF-8, or UTF-16 or UTF-32 with a mark. Throws `std::runtime_error` if it is none, or empty, or
/// over 1 GiB.
std::string read_text(const std::filesystem::path& file);

/// Simple sentences, the same on every run.
std::string generate_text();

}  // namespace examples
