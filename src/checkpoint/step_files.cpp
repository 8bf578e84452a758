#include "checkpoint/step_files.h"

#include <fmt/format.h>

#include "support/numbers.h"

namespace detddp::detail {

std::string step_file_name(std::int64_t step) {
  return fmt::format("step-{:08}.safetensors", step);
}

std::map<std::int64_t, std::filesystem::path> step_files(const std::filesystem::path& folder,
                                                         const std::string& suffix) {
  std::map<std::int64_t, std::filesystem::path> files;
  if (!std::filesystem::exists(folder)) {
    return files;
  }
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const std::size_t start = name.find('-') + 1;
    const auto step = from_text<std::int64_t>(name.substr(start, name.find('.') - start));
    if (step && name == step_file_name(*step) + suffix) {
      files.emplace(*step, entry.path());
    }
  }
  return files;
}

}  // namespace detddp::detail
