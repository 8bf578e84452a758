#pragma once

#include <filesystem>
#include <list>
#include <map>
#include <string>

#include "checkpoint/safetensors_file.h"

namespace detddp::detail {

/// The tensors of a safetensors file, or of the shards that an index names. None is read yet.
class WeightFiles {
 public:
  struct Source {
    const SafetensorsFile* file;
    const SafetensorsFile::Entry* entry;

    at::Tensor read() const { return file->read(*entry); }
  };

  /// `path` is a file, an index, or a folder with one of them. Throws `Error` unless all are whole.
  explicit WeightFiles(const std::filesystem::path& path);

  bool is_checkpoint() const { return files_.front().is_checkpoint(); }
  /// A checkpoint's tied weight is there under each of its names.
  const std::map<std::string, Source>& tensors() const { return tensors_; }

 private:
  std::map<std::string, Source> open(const std::filesystem::path& path);
  void open_shards(const std::filesystem::path& index);

  std::list<SafetensorsFile> files_;
  std::map<std::string, Source> tensors_;
};

}  // namespace detddp::detail
