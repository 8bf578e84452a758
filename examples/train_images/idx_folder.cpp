#include "train_images/idx_folder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <regex>
#include <stdexcept>

namespace examples {
namespace {

using Path = std::filesystem::path;

// "Train-Images.idx3-ubyte.gz" gives "train-images-idx3-ubyte-gz".
std::string plain_name(const Path& path) {
  std::string name = path.filename().string();
  std::ranges::transform(name, name.begin(), [](unsigned char c) {
    return c == '.' || c == '_' ? '-' : static_cast<char>(std::tolower(c));
  });
  return name;
}

// Also looks in `raw`, as torchvision has it, in `gzip`, as EMNIST has, and in a folder named like
// the file, as some archives unpack. Of a file and its gzipped twin, it takes the first.
void add_files(const Path& folder, int depth, std::map<std::string, IdxFiles>& sets) {
  // Not the "._" twins that macOS adds.
  static const std::regex pattern(
      "(?:([^-].*)-)?(train|t10k|test)-(images|labels)-idx[123]-(ubyte|int)(-gz)?");
  std::vector<Path> entries(std::filesystem::directory_iterator(folder), {});
  std::ranges::sort(entries, {}, [](const Path& entry) {
    return std::pair(std::filesystem::is_directory(entry), entry);
  });
  for (const Path& entry : entries) {
    const std::string name = plain_name(entry);
    std::smatch parts;
    const bool matches = std::regex_match(name, parts, pattern);
    if (std::filesystem::is_directory(entry)) {
      if (depth < 2 && (matches || name == "raw" || name == "gzip")) {
        add_files(entry, depth + 1, sets);
      }
    } else if (matches) {
      IdxFiles& set = sets.try_emplace(parts[1], IdxFiles{parts[1]}).first->second;
      Path& file = (parts[3] == "images" ? set.images : set.labels).at(parts[2] == "train" ? 0 : 1);
      file = file.empty() ? entry : file;
    }
  }
}

}  // namespace

IdxFiles find_idx_files(const Path& path) {
  std::map<std::string, IdxFiles> sets;
  if (std::filesystem::is_directory(path)) {
    add_files(path, 0, sets);
  } else {
    if (const Path folder = path.empty() ? path : std::filesystem::absolute(path).parent_path();
        std::filesystem::is_directory(folder)) {
      add_files(folder, 0, sets);
    }
    std::erase_if(sets, [&](const auto& set) { return set.first != plain_name(path); });
    if (sets.empty()) {
      throw std::runtime_error(
          fmt::format("\"{}\" is not a folder; --data must name one with MNIST's "
                      "four files, or be \"generated\"",
                      path.string()));
    }
  }
  if (sets.size() > 1 && !sets.contains("")) {
    throw std::runtime_error(fmt::format("{} has several data sets: {}; name one, as in --data {}",
                                         path.string(), fmt::join(sets | std::views::keys, ", "),
                                         (path / sets.begin()->first).string()));
  }
  IdxFiles files = sets.empty() ? IdxFiles() : sets.begin()->second;
  const std::string start = files.set.empty() ? "" : files.set + "-";
  for (std::size_t split = 0; split < 2; ++split) {
    if (files.images.at(split).empty() || files.labels.at(split).empty()) {
      throw std::runtime_error(
          fmt::format("{} has no file {}{}-{}-ubyte, gzipped or not; --data must name a folder "
                      "with MNIST's four files",
                      path.string(), start,
                      split == 0      ? "train"
                      : start.empty() ? "t10k"
                                      : "test",
                      files.images.at(split).empty() ? "images-idx3" : "labels-idx1"));
    }
  }
  return files;
}

}  // namespace examples
