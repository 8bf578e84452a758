#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>

#include "checkpoint/file_layout.h"
#include "checkpoint/safetensors_file.h"
#include "checkpoint/step_files.h"
#include "cli/commands.h"
#include "support/error.h"

namespace detddp::cli {
namespace {

using detail::Json;

std::filesystem::path file_to_show(const std::filesystem::path& path) {
  if (!std::filesystem::is_directory(path)) {
    return path;
  }
  const auto files = detail::step_files(path);
  if (files.empty()) {
    detail::fail(path.string(), " holds no checkpoint of a CheckpointFolder; name a file");
  }
  return files.rbegin()->second;
}

Json summary_of(const detail::SafetensorsFile& file) {
  Json summary = {{"file", file.path().string()},
                  {"checkpoint", file.is_checkpoint()},
                  {"tensors", Json::object()}};
  for (const char* section : {"steps", "recipe", "environment", "values"}) {
    summary[section] = Json::object();
  }
  for (const auto& [key, value] : file.metadata()) {
    const std::string part = file.is_checkpoint() ? key.substr(0, key.find('/')) : "";
    const std::string rest = key.substr(std::min(part.size() + 1, key.size()));
    if (part == "recipe" || part == "environment") {
      summary[part][rest] = value;
    } else if (part.starts_with("model") && rest == "steps") {
      summary["steps"][part] = value;
    } else {
      summary["values"][key] = value;
    }
  }
  for (const auto& entry : file.entries()) {
    summary["tensors"][entry.name] = {{"dtype", c10::toString(entry.type)},
                                      {"shape", entry.shape},
                                      {"bytes", entry.end - entry.begin}};
  }
  return summary;
}

// There are several of these for each parameter, and they say nothing to a reader.
bool is_bookkeeping(const std::string& key, const std::string& value) {
  const std::string part = key.substr(0, key.find('/'));
  const std::string rest = key.substr(std::min(part.size() + 1, key.size()));
  return value == "undefined" || (part.starts_with("model") && rest == "history") ||
         (part.starts_with("optimizer") && rest.find('/') != std::string::npos &&
          !rest.starts_with("group ") && !rest.starts_with("members/"));
}

void print_section(const std::string& title,
                   const std::vector<std::pair<std::string, std::string>>& rows) {
  if (rows.empty()) {
    return;
  }
  std::size_t width = 0;
  for (const auto& row : rows) {
    width = std::max(width, row.first.size());
  }
  std::cout << '\n' << title << '\n';
  for (const auto& [name, value] : rows) {
    std::cout << fmt::format("  {:{}}  {}\n", name, width, value);
  }
}

void print_summary(const Json& summary, const std::filesystem::path& path) {
  std::cout << path.string()
            << (summary["checkpoint"] ? ": a checkpoint, whose checksum matches\n"
                                      : ": a safetensors file\n");
  for (const auto& [model, steps] : summary["steps"].items()) {
    std::cout << model << " at step " << steps.get<std::string>() << '\n';
  }
  for (const char* section : {"recipe", "environment", "values"}) {
    std::vector<std::pair<std::string, std::string>> rows;
    for (const auto& [key, value] : summary[section].items()) {
      if (!is_bookkeeping(key, value)) {
        rows.emplace_back(key, value);
      }
    }
    print_section(section, rows);
  }
  std::vector<std::pair<std::string, std::string>> rows;
  std::uint64_t bytes = 0;
  for (const auto& [name, tensor] : summary["tensors"].items()) {
    bytes += tensor["bytes"].get<std::uint64_t>();
    rows.emplace_back(name, fmt::format("{} {}", tensor["dtype"].get<std::string>(),
                                        tensor["shape"].get<std::vector<std::int64_t>>()));
  }
  print_section(fmt::format("{} tensors, of {} bytes", rows.size(), bytes), rows);
}

}  // namespace

void show(const std::filesystem::path& path, bool as_json) {
  const detail::SafetensorsFile file(file_to_show(path));
  if (file.is_checkpoint()) {
    file.verify();
  }
  if (as_json) {
    std::cout << detail::to_line(summary_of(file));
  } else {
    print_summary(summary_of(file), file.path());
  }
}

}  // namespace detddp::cli
