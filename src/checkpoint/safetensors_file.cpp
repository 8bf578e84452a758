#include <ATen/ops/empty.h>
#include <fcntl.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "checkpoint/file_layout.h"
#include "checkpoint/snapshot_file.h"
#include "support/dense.h"
#include "support/error.h"
#include "support/file.h"
#include "support/json.h"
#include "support/numbers.h"
#include "trace/hasher.h"

namespace detddp::detail {
namespace {

constexpr std::size_t kMaxDimensions = 64;

struct Entry {
  std::string name;
  at::ScalarType type;
  std::vector<std::int64_t> shape;
  std::uint64_t begin;
  std::uint64_t end;
};

class Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : file_(path, O_RDONLY), left_(file_.size()) {}

  Snapshot read() {
    std::string text = read_header();
    const std::optional<Json> header = parse_object(text);
    if (!header) {
      damaged("its header is not valid JSON");
    }
    Snapshot snapshot{values_of(*header), {}};
    const std::vector<Entry> entries = entries_of(*header);

    if (!text.starts_with(kHeaderStart) || text.size() < kHeaderStart.size() + kChecksumDigits) {
      damaged("another program has rewritten its header");
    }
    const std::string expected = text.substr(kHeaderStart.size(), kChecksumDigits);
    text.replace(kHeaderStart.size(), kChecksumDigits, kChecksumDigits, '0');
    Hasher checksum;
    checksum.text(text);
    for (const Entry& entry : entries) {
      const at::Tensor tensor = at::empty(entry.shape, at::dtype(entry.type));
      file_.read(elements<std::byte>(tensor));
      checksum.bytes(elements<const std::byte>(tensor));
      snapshot.tensors.emplace(entry.name, tensor);
    }
    if (checksum.hex() != expected) {
      damaged("its checksum does not match");
    }
    return snapshot;
  }

 private:
  template <typename... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(file_.path().string(), " ", parts...);
  }
  [[noreturn]] void damaged(const std::string& how) const {
    refuse("is damaged or was altered: ", how, "; restore it from a copy");
  }
  [[noreturn]] void truncated(std::uint64_t needed) const {
    refuse("is truncated: ", needed - left_, " bytes or more are missing; copy it again");
  }

  std::string read_header() {
    if (left_ > kMaxCheckpointBytes) {
      refuse("is larger than the limit of 1 TiB; give the path of a checkpoint");
    }
    std::uint64_t size = 0;
    char first = 0;
    if (left_ <= sizeof(size)) {
      truncated(sizeof(size) + 1);
    }
    file_.read(std::as_writable_bytes(std::span(&size, 1)));
    file_.read(std::as_writable_bytes(std::span(&first, 1)));
    left_ -= sizeof(size);
    if (first != '{' || size == 0) {
      refuse("is not a safetensors file",
             (size & 0xFFFF) == 0x4B50 ? ", but a zip file as torch::save writes" : "",
             "; give the path of a file that Checkpoint::save wrote, uncompressed");
    }
    if (size > kMaxHeaderBytes) {
      damaged("its header claims more than the limit of 64 MiB");
    }
    if (size > left_) {
      truncated(size);
    }
    std::string text(size, first);
    file_.read(std::as_writable_bytes(std::span(text).subspan(1)));
    left_ -= size;
    return text;
  }

  std::map<std::string, std::string> values_of(const Json& header) const {
    const auto metadata = header.find(kMetadataKey);
    if (metadata == header.end() || !metadata->contains(kFormatKey)) {
      refuse(
          "is a safetensors file, but no detddp checkpoint; give one that Checkpoint::save wrote");
    }
    std::map<std::string, std::string> values;
    for (const auto& [key, value] : metadata->items()) {
      if (!value.is_string()) {
        damaged("its metadata is not all text");
      }
      values.emplace(key, value.get<std::string>());
    }
    const std::int64_t format = from_text<std::int64_t>(values[kFormatKey]).value_or(0);
    if (format > kCheckpointFormat) {
      refuse("has format ", format, ", and this detddp reads up to ", kCheckpointFormat,
             "; use a newer detddp");
    }
    if (format < 1) {
      damaged("it has no format number");
    }
    values.erase(kFormatKey);
    values.erase(kChecksumKey);
    return values;
  }

  std::vector<std::int64_t> sizes_in(const Json& entry, const char* key) const {
    const auto list = entry.find(key);
    const auto is_size = [](const Json& item) {
      return item.is_number_unsigned() && item.get<std::uint64_t>() <= kMaxCheckpointBytes;
    };
    if (list == entry.end() || !list->is_array() || list->size() > kMaxDimensions ||
        !std::all_of(list->begin(), list->end(), is_size)) {
      damaged(concat("a tensor's ", key, " is missing or out of range"));
    }
    return list->get<std::vector<std::int64_t>>();
  }

  Entry entry_of(const std::string& name, const Json& entry) const {
    const std::vector<std::int64_t> shape = sizes_in(entry, "shape");
    const std::vector<std::int64_t> offsets = sizes_in(entry, "data_offsets");
    const Json dtype = entry.value("dtype", Json());
    const auto* stored = std::ranges::find(
        kStoredTypes, dtype.is_string() ? dtype.get<std::string>() : "", &StoredType::name);
    if (stored == kStoredTypes.end() || offsets.size() != 2) {
      damaged(concat("\"", name, "\" has no known dtype or place"));
    }
    // An empty tensor's other sizes are bounded too, since its strides multiply them.
    std::uint64_t extent = c10::elementSize(stored->type);
    for (const std::int64_t size : shape) {
      if (__builtin_mul_overflow(extent, std::max<std::uint64_t>(size, 1), &extent) ||
          extent > kMaxCheckpointBytes) {
        damaged(concat("\"", name, "\" claims more than the limit of 1 TiB"));
      }
    }
    const std::uint64_t bytes = std::ranges::count(shape, 0) > 0 ? 0 : extent;
    if (std::cmp_not_equal(offsets[1] - offsets[0], bytes)) {
      damaged(concat("the shape of \"", name, "\" does not fit its bytes"));
    }
    return {name, stored->type, shape, static_cast<std::uint64_t>(offsets[0]),
            static_cast<std::uint64_t>(offsets[1])};
  }

  // In the order of their bytes, which must tile the rest of the file.
  std::vector<Entry> entries_of(const Json& header) const {
    std::vector<Entry> entries;
    for (const auto& [name, entry] : header.items()) {
      if (name != kMetadataKey) {
        entries.push_back(entry_of(name, entry));
      }
    }
    std::ranges::sort(entries, {},
                      [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
    std::uint64_t end = 0;
    for (const Entry& entry : entries) {
      if (entry.begin != std::exchange(end, entry.end)) {
        damaged("its tensors overlap or leave gaps");
      }
    }
    if (end > left_) {
      truncated(end);
    }
    if (end < left_) {
      damaged("it is longer than its header says");
    }
    return entries;
  }

  File file_;
  std::uint64_t left_;
};

}  // namespace

Snapshot read_snapshot(const std::filesystem::path& path) { return Reader(path).read(); }

}  // namespace detddp::detail
