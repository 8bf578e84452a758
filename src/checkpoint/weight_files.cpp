#include "checkpoint/weight_files.h"

#include <vector>

#include "checkpoint/file_layout.h"
#include "checkpoint/weight_index.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

// By the Hugging Face Hub's names, or else the only candidate.
std::filesystem::path weights_in(const std::filesystem::path& folder) {
  for (const std::string suffix : {".safetensors.index.json", ".safetensors"}) {
    if (std::filesystem::path usual = folder / ("model" + suffix); std::filesystem::exists(usual)) {
      return usual;
    }
  }
  for (const char* suffix : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::filesystem::path> found;
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      // macOS puts a "._" twin beside each file of an archive.
      if (const std::string name = entry.path().filename();
          name.ends_with(suffix) && !name.starts_with('.')) {
        found.push_back(entry.path());
      }
    }
    if (found.size() > 1) {
      fail(folder.string(), " has ", found.size(), " files that end in ", suffix,
           "; name one, or the index of a sharded model");
    }
    if (!found.empty()) {
      return found.front();
    }
  }
  fail(folder.string(), " has no .safetensors file and no index of any; give a model's folder");
}

}  // namespace

WeightFiles::WeightFiles(const std::filesystem::path& path) {
  const std::filesystem::path file = std::filesystem::is_directory(path) ? weights_in(path) : path;
  if (file.extension() == ".json") {
    open_shards(file);
  } else {
    tensors_ = open(file);
  }
}

std::map<std::string, WeightFiles::Source> WeightFiles::open(const std::filesystem::path& path) {
  const SafetensorsFile& file = files_.emplace_back(path);
  std::map<std::string, Source> sources;
  for (const SafetensorsFile::Entry& entry : file.entries()) {
    sources.emplace(entry.name, Source{&file, &entry});
  }
  if (file.is_checkpoint()) {
    file.verify();
    for (const auto& [key, first_name] : file.metadata()) {
      if (const auto first = sources.find(first_name);
          key.starts_with(kTiePrefix) && first != sources.end()) {
        sources.emplace(key.substr(kTiePrefix.size()), first->second);
      }
    }
  }
  return sources;
}

void WeightFiles::open_shards(const std::filesystem::path& index) {
  std::map<std::filesystem::path, std::map<std::string, Source>> shards;
  for (const auto& [name, file] : read_weight_index(index)) {
    const std::filesystem::path path = index.parent_path() / file;
    const auto [shard, is_new] = shards.try_emplace(file);
    if (is_new) {
      if (!std::filesystem::exists(path)) {
        fail(index.string(), " names the shard ", file, ", which is missing; download all of them");
      }
      shard->second = open(path);
    }
    const auto source = shard->second.find(name);
    if (source == shard->second.end()) {
      fail(path.string(), " has no \"", name,
           "\", though the index puts it there; download both from one revision");
    }
    tensors_.insert(*source);
  }
}

}  // namespace detddp::detail
