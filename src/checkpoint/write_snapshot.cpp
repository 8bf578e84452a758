#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "checkpoint/file_layout.h"
#include "checkpoint/snapshot_file.h"
#include "support/dense.h"
#include "support/error.h"
#include "support/file.h"
#include "support/json.h"
#include "trace/hasher.h"

namespace detddp::detail {
namespace {

namespace fs = std::filesystem;
using Written = std::pair<std::string, at::Tensor>;

std::string header_of(const Snapshot& snapshot, const std::vector<Written>& entries) {
  Json metadata = snapshot.values;
  metadata[kFormatKey] = std::to_string(kCheckpointFormat);
  std::string tensors;
  std::uint64_t offset = 0;
  for (const auto& [name, tensor] : entries) {
    if (tensor.is_quantized() || tensor.layout() != at::kStrided || tensor.is_nested()) {
      fail("\"", name, "\" is a ", tensor.toString(),
           ", which a checkpoint cannot hold; keep it dense, or add its plain parts");
    }
    Json entry = {{"dtype", "U8"},
                  {"shape", tensor.sizes().vec()},
                  {"data_offsets", {offset, offset + tensor.nbytes()}}};
    if (const auto* stored =
            std::ranges::find(kStoredTypes, tensor.scalar_type(), &StoredType::type);
        stored != kStoredTypes.end()) {
      entry["dtype"] = stored->name;
    } else {
      entry["shape"].push_back(tensor.itemsize());
      metadata[kTypePrefix + name] = c10::toString(tensor.scalar_type());
    }
    tensors += "," + Json(name).dump() + ":" + entry.dump();
    offset += tensor.nbytes();
  }
  // Joined by hand, so that the checksum comes first and the tensors in the order of their bytes.
  std::string header = concat(kHeaderStart, std::string(kChecksumDigits, '0'), "\",",
                              metadata.dump().substr(1), tensors);
  header += "}";
  header.resize((header.size() + 7) / 8 * 8, ' ');
  if (header.size() > kMaxHeaderBytes || 8 + header.size() + offset > kMaxCheckpointBytes) {
    fail("a checkpoint may have 1 TiB and a header of 64 MiB, but this would have ", offset,
         " bytes and one of ", header.size(), "; split it into several");
  }
  return header;
}

// Visits the bytes in row-major order. A tensor on a GPU or with other strides is copied in pieces.
void for_each_chunk(const at::Tensor& tensor,
                    c10::function_ref<void(std::span<const std::byte>)> visit) {
  if (tensor.nbytes() <= kChunkBytes) {
    const at::Tensor dense = row_major(tensor);
    visit(elements<const std::byte>(dense));
    return;
  }
  const auto sizes = tensor.sizes();
  const auto* const outer = std::ranges::find_if(sizes, [](std::int64_t size) { return size > 1; });
  for (const at::Tensor& half : tensor.detach().chunk(2, outer - sizes.begin())) {
    for_each_chunk(half, visit);
  }
}

void write_content(const File& file, const std::string& header,
                   const std::vector<Written>& entries) {
  Hasher checksum;
  const auto put = [&](std::span<const std::byte> bytes) {
    checksum.bytes(bytes);
    file.write(bytes);
  };
  const std::uint64_t header_size = header.size();
  put(std::as_bytes(std::span(&header_size, 1)));
  put(std::as_bytes(std::span(header)));
  for (const Written& entry : entries) {
    for_each_chunk(entry.second, put);
  }
  const std::string digits = checksum.hex();
  file.seek(sizeof(header_size) + kHeaderStart.size());
  file.write(std::as_bytes(std::span(digits)));
}

// Follows links, even one whose target is yet to be made, so that the rename leaves them be.
fs::path target_of(const fs::path& path) {
  fs::path target = fs::weakly_canonical(fs::absolute(path));
  while (fs::is_symlink(target)) {
    target = fs::weakly_canonical(target.parent_path() / fs::read_symlink(target));
  }
  if (!path.has_filename() || (fs::exists(target) && !fs::is_regular_file(target))) {
    fail("\"", path.string(), "\" is not a regular file; give the path of one");
  }
  return target;
}

}  // namespace

void check_writable(const fs::path& path) {
  std::error_code error;
  try {
    fs::path partial = target_of(path).string() + ".partial";
    if (!fs::exists(partial) || faccessat(AT_FDCWD, partial.c_str(), W_OK, AT_EACCESS) == 0) {
      while (!fs::exists(partial.parent_path())) {
        partial = partial.parent_path();
      }
      std::string probe = partial.parent_path() / ".detddp-XXXXXX";
      if (const int descriptor = mkostemp(probe.data(), O_CLOEXEC); descriptor >= 0) {
        close(descriptor);
        fs::remove(probe);
        return;
      }
    }
    error.assign(errno, std::generic_category());
  } catch (const fs::filesystem_error& failure) {
    error = failure.code();
  }
  fail("cannot write ", path.string(), ": ", error.message(),
       "; check the path and its permissions");
}

void write_snapshot(const fs::path& path, const Snapshot& snapshot) {
  // Widest elements first, so that every tensor is aligned for a reader that maps the file.
  std::vector<Written> entries(snapshot.tensors.begin(), snapshot.tensors.end());
  std::ranges::stable_sort(entries, std::greater<>(),
                           [](const Written& entry) { return entry.second.element_size(); });
  const std::string header = header_of(snapshot, entries);

  const fs::path target = target_of(path);
  fs::create_directories(target.parent_path());
  // One fixed name, so that killed runs leave one such file and not a pile.
  const File partial(target.string() + ".partial", O_WRONLY | O_CREAT | O_NOFOLLOW);
  if (!partial.try_lock()) {
    fail("another run is saving to ", path.string(), "; give each run its own file");
  }
  try {
    partial.truncate();
    if (std::error_code ignored; fs::exists(target)) {
      fs::permissions(partial.path(), fs::status(target).permissions() | fs::perms::owner_write,
                      ignored);
    }
    write_content(partial, header, entries);
    partial.sync();
    fs::rename(partial.path(), target);
  } catch (...) {
    std::error_code ignored;
    fs::remove(partial.path(), ignored);
    throw;
  }
  File(target.parent_path(), O_RDONLY | O_DIRECTORY).sync();
}

}  // namespace detddp::detail
