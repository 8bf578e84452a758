#include "checkpoint/weight_index.h"

#include <fcntl.h>

#include <algorithm>

#include "checkpoint/file_layout.h"
#include "support/error.h"
#include "support/file.h"
#include "support/json.h"

namespace detddp::detail {

WeightIndex parse_weight_index(std::string_view text, const std::filesystem::path& path) {
  const std::optional<Json> index = parse_object(text);
  if (!index) {
    fail(path.string(),
         " is not a whole JSON object in UTF-8; download it again, or save it as UTF-8");
  }
  const auto map = index->find("weight_map");
  if (map == index->end() || !map->is_object() || map->empty()) {
    fail(path.string(), " has no \"weight_map\"; give the model's .safetensors.index.json");
  }
  WeightIndex files;
  for (const auto& [name, value] : map->items()) {
    const std::filesystem::path file = value.is_string() ? value.get<std::string>() : "";
    if (!file.has_filename() || file.is_absolute() || std::ranges::count(file, "..") > 0 ||
        file.native().find('\0') != std::string::npos) {
      fail(path.string(), " puts \"", name, "\" in ", value.dump(),
           "; it must name a file in the index's own folder");
    }
    files.emplace(name, file.lexically_normal());
  }
  return files;
}

WeightIndex read_weight_index(const std::filesystem::path& path) {
  const File file(path, O_RDONLY);
  if (file.size() > kMaxHeaderBytes) {
    fail(path.string(), " is larger than an index's limit of 64 MiB; give the model's index");
  }
  std::string text(file.size(), '\0');
  file.read(std::as_writable_bytes(std::span(text)));
  return parse_weight_index(text, path);
}

}  // namespace detddp::detail
