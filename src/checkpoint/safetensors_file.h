#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "support/file.h"
#include "support/json.h"
#include "trace/hasher.h"

namespace detddp::detail {

/// Any safetensors file, open for reading. Each function throws `Error` with the path and the cause
/// if the file is truncated, damaged, of another kind, or a checkpoint of a newer format.
class SafetensorsFile {
 public:
  struct Entry {
    std::string name;
    at::ScalarType type;
    std::vector<std::int64_t> shape;
    /// Of its bytes, from the header's end.
    std::uint64_t begin;
    std::uint64_t end;
  };

  /// Reads only the header, and checks it against the file's size.
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  /// Whether `Checkpoint::save` wrote it. Only then has it a checksum.
  bool is_checkpoint() const { return is_checkpoint_; }
  /// Without the keys that describe the file itself.
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  /// In the order of their bytes.
  const std::vector<Entry>& entries() const { return entries_; }

  at::Tensor read(const Entry& entry) const;
  /// These check a checkpoint's checksum. `verify` keeps nothing in memory.
  std::map<std::string, at::Tensor> read_all() const;
  void verify() const;

 private:
  [[noreturn]] void refuse(const std::string& why) const;
  [[noreturn]] void damaged(const std::string& how) const;
  void need(std::uint64_t bytes) const;

  void read_header();
  void take_metadata(const Json& header);
  std::vector<std::int64_t> sizes_in(const Json& entry, const char* key) const;
  Entry entry_of(const std::string& name, const Json& entry);
  void take_entries(const Json& header);
  /// `hash_data` adds all bytes after the header.
  void check(c10::function_ref<void(Hasher&)> hash_data) const;

  File file_;
  std::uint64_t size_;
  std::string header_;
  bool is_checkpoint_ = false;
  std::map<std::string, std::string> metadata_;
  std::vector<Entry> entries_;
};

}  // namespace detddp::detail
