#include "checkpoint/safetensors_file.h"

#include <ATen/ops/empty.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <utility>

#include "checkpoint/file_layout.h"
#include "support/dense.h"
#include "support/error.h"
#include "support/numbers.h"

namespace detddp::detail {
namespace {

constexpr std::size_t kMaxDimensions = 64;
constexpr std::uint64_t kLengthBytes = 8;

// What people have in place of a safetensors file, by its first bytes.
std::string_view advice_for(std::string_view start) {
  constexpr auto kKinds = std::to_array<std::pair<std::string_view, std::string_view>>(
      {{"PK",
        ", but a zip file as torch::save writes; convert it with safetensors.torch.save_file"},
       {"\x80\x02", ", but a pickle; convert it with safetensors.torch.save_file"},
       {"\x1f\x8b", ", but a gzip file; gunzip it"},
       {"GGUF", ", but a GGUF file; take the model's safetensors weights"},
       {"version h", ", but a Git LFS pointer; fetch the file with `git lfs pull`"},
       {"<", ", but a web page; download the file itself"},
       {"{", ", but JSON; an index's name must end in .json"}});
  for (const auto& [signature, advice] : kKinds) {
    if (start.starts_with(signature)) {
      return advice;
    }
  }
  return "; give the path of one, uncompressed";
}

std::optional<at::ScalarType> type_named(std::string_view name) {
  for (int number = 0; number < static_cast<int>(at::ScalarType::Undefined); ++number) {
    if (const auto type = static_cast<at::ScalarType>(number);
        c10::toString(type) == name && !c10::isQIntType(type)) {
      return type;
    }
  }
  return std::nullopt;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : file_(path, O_RDONLY), size_(file_.size()) {
  read_header();
  const std::optional<Json> header = parse_object(header_);
  if (!header) {
    damaged("its header is not valid JSON");
  }
  take_metadata(*header);
  take_entries(*header);
}

void SafetensorsFile::refuse(const std::string& why) const { fail(path().string(), " ", why); }

void SafetensorsFile::damaged(const std::string& how) const {
  refuse("is damaged or was altered: " + how + "; restore it from a copy");
}

void SafetensorsFile::need(std::uint64_t bytes) const {
  if (bytes > size_) {
    refuse(concat("is truncated: ", bytes - size_, " bytes or more are missing; copy it again"));
  }
}

void SafetensorsFile::read_header() {
  if (size_ > kMaxCheckpointBytes) {
    refuse("is larger than the limit of 1 TiB; give the path of a checkpoint");
  }
  std::array<char, kLengthBytes + 1> start{};
  need(start.size());
  file_.read(std::as_writable_bytes(std::span(start)));
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (start.back() != '{' || length == 0) {
    refuse(concat("is not a safetensors file", advice_for({start.data(), start.size()})));
  }
  if (length > kMaxHeaderBytes) {
    damaged("its header claims more than the limit of 64 MiB");
  }
  need(kLengthBytes + length);
  header_.assign(length, '{');
  file_.read(std::as_writable_bytes(std::span(header_).subspan(1)));
}

void SafetensorsFile::take_metadata(const Json& header) {
  const auto metadata = header.find(kMetadataKey);
  if (metadata == header.end() || !metadata->is_object()) {
    return;
  }
  is_checkpoint_ = metadata->contains(kFormatKey);
  for (const auto& [key, value] : metadata->items()) {
    if (is_checkpoint_ && !value.is_string()) {
      damaged("its metadata is not all text");
    }
    metadata_.emplace(key, value.is_string() ? value.get<std::string>() : value.dump());
  }
  if (!is_checkpoint_) {
    return;
  }
  const std::int64_t format = from_text<std::int64_t>(metadata_[kFormatKey]).value_or(0);
  if (format > kCheckpointFormat) {
    refuse(concat("has format ", format, ", and this detddp reads up to ", kCheckpointFormat,
                  "; use a newer detddp"));
  }
  if (format < 1) {
    damaged("it has no format number");
  }
  metadata_.erase(kFormatKey);
  metadata_.erase(kChecksumKey);
}

std::vector<std::int64_t> SafetensorsFile::sizes_in(const Json& entry, const char* key) const {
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

SafetensorsFile::Entry SafetensorsFile::entry_of(const std::string& name, const Json& entry) {
  std::vector<std::int64_t> shape = sizes_in(entry, "shape");
  const std::vector<std::int64_t> offsets = sizes_in(entry, "data_offsets");
  const Json dtype = entry.value("dtype", Json());
  if (!dtype.is_string() || offsets.size() != 2) {
    damaged(concat("\"", name, "\" has no known dtype or place"));
  }
  const auto* stored = std::ranges::find(kStoredTypes, dtype.get<std::string>(), &StoredType::name);
  if (stored == kStoredTypes.end()) {
    refuse(concat("has \"", name, "\" as ", dtype.dump(),
                  ", a dtype that detddp does not read; convert it"));
  }
  at::ScalarType type = stored->type;
  if (const auto true_type = metadata_.extract(kTypePrefix + name)) {
    const auto named = type_named(true_type.mapped());
    if (!named || type != at::kByte || shape.empty() ||
        std::cmp_not_equal(shape.back(), c10::elementSize(*named))) {
      damaged(concat("\"", name, "\" does not hold values of type ", true_type.mapped()));
    }
    type = *named;
    shape.pop_back();
  }
  // An empty tensor's other sizes are bounded too, since its strides multiply them.
  std::uint64_t extent = c10::elementSize(type);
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
  return {name, type, shape, static_cast<std::uint64_t>(offsets[0]),
          static_cast<std::uint64_t>(offsets[1])};
}

// Their bytes must tile the rest of the file.
void SafetensorsFile::take_entries(const Json& header) {
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadataKey) {
      entries_.push_back(entry_of(name, entry));
    }
  }
  std::ranges::stable_sort(entries_, {},
                           [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  std::uint64_t end = 0;
  for (const Entry& entry : entries_) {
    if (entry.begin != std::exchange(end, entry.end)) {
      damaged("its tensors overlap or leave gaps");
    }
  }
  end += kLengthBytes + header_.size();
  need(end);
  if (end < size_) {
    damaged("it is longer than its header says");
  }
}

at::Tensor SafetensorsFile::read(const Entry& entry) const {
  at::Tensor tensor = at::empty(entry.shape, at::dtype(entry.type));
  file_.seek(kLengthBytes + header_.size() + entry.begin);
  file_.read(elements<std::byte>(tensor));
  return tensor;
}

void SafetensorsFile::check(c10::function_ref<void(Hasher&)> hash_data) const {
  if (!is_checkpoint_) {
    refuse("is a safetensors file, but no detddp checkpoint; take its tensors with load_weights");
  }
  if (!header_.starts_with(kHeaderStart) ||
      header_.size() < kHeaderStart.size() + kChecksumDigits) {
    damaged("another program has rewritten its header");
  }
  Hasher checksum;
  checksum.text(
      std::string(header_).replace(kHeaderStart.size(), kChecksumDigits, kChecksumDigits, '0'));
  hash_data(checksum);
  if (checksum.hex() != header_.substr(kHeaderStart.size(), kChecksumDigits)) {
    damaged("its checksum does not match");
  }
}

std::map<std::string, at::Tensor> SafetensorsFile::read_all() const {
  std::map<std::string, at::Tensor> tensors;
  check([&](Hasher& checksum) {
    for (const Entry& entry : entries_) {
      checksum.bytes(elements<const std::byte>(tensors[entry.name] = read(entry)));
    }
  });
  return tensors;
}

void SafetensorsFile::verify() const {
  check([&](Hasher& checksum) {
    std::vector<std::byte> buffer;
    std::uint64_t offset = kLengthBytes + header_.size();
    for (file_.seek(offset); offset < size_; offset += buffer.size()) {
      buffer.resize(std::min(size_ - offset, kChunkBytes));
      file_.read(buffer);
      checksum.bytes(buffer);
    }
  });
}

}  // namespace detddp::detail
