#include "train_images/idx_file.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <span>
#include <stdexcept>
#include <system_error>
#include <vector>

namespace examples {
namespace {

constexpr std::uint8_t kUnsignedByte = 0x08;
constexpr std::uint8_t kShort = 0x0B;
constexpr std::uint8_t kInt = 0x0C;

// zlib passes a file that is not gzipped through unchanged.
class Reader {
 public:
  explicit Reader(const std::filesystem::path& path)
      : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) {
      refuse("cannot be opened: " + std::generic_category().message(errno));
    }
  }

  std::size_t read(std::span<std::uint8_t> out) {
    const std::size_t count = gzfread(out.data(), 1, out.size(), file_.get());
    const int system_error = errno;
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) {
      refuse("cannot be read: " + std::generic_category().message(system_error));
    }
    if (status != Z_OK) {
      refuse(fmt::format("is a {} gzip file; download it again",
                         status == Z_BUF_ERROR ? "truncated" : "damaged"));
    }
    return count;
  }

  [[noreturn]] void refuse(const std::string& fault) const {
    throw std::runtime_error(path_.string() + " " + fault);
  }

 private:
  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

// The last size is that of a value in bytes.
std::vector<std::int64_t> read_shape(Reader& reader, bool of_labels) {
  std::array<std::uint8_t, 4> word{};
  const std::size_t count = reader.read(word);
  if (count == 0) {
    reader.refuse("is empty; download it again");
  }
  if (word[0] == 0x1F && word[1] == 0x8B) {
    reader.refuse("was gzipped twice; gunzip it once");
  }
  if (word[0] == 0xFD && word[1] == '7') {
    reader.refuse("is compressed with xz; unpack it with unxz");
  }
  if (word[0] != 0 || word[1] != 0) {
    reader.refuse("is not an IDX file; check that the download is the data, not a web page");
  }
  if (count != word.size()) {
    reader.refuse("is truncated within its header; download it again");
  }
  const std::int64_t width = word[2] == kInt ? 4 : word[2] == kShort ? 2 : 1;
  if (word[2] != kUnsignedByte && (!of_labels || width == 1)) {
    reader.refuse("does not hold unsigned bytes; convert it to IDX type 0x08");
  }
  const int dims = word[3];
  if (of_labels ? dims != 1 && dims != 2 : dims != 3) {
    reader.refuse(
        fmt::format("has {} dimensions, not {}; images have 3 and labels 1, so check "
                    "whether two files were swapped",
                    dims, of_labels ? 1 : 3));
  }

  std::vector<std::int64_t> shape(dims);
  std::int64_t bytes = width;
  for (std::int64_t& size : shape) {
    if (reader.read(word) != word.size()) {
      reader.refuse("is truncated within its header; download it again");
    }
    for (const std::uint8_t byte : word) {
      size = (size << 8) | byte;
    }
    if (size == 0) {
      reader.refuse("holds no values; use a data set with at least one sample");
    }
    bytes *= std::min(size, kMaxIdxBytes + 1);
    if (bytes > kMaxIdxBytes) {
      reader.refuse("announces more than the limit of 2 GiB; it is damaged, or must be split");
    }
  }
  shape.push_back(width);
  return shape;
}

// The buffer grows with what is read, so that a damaged header costs no memory.
std::vector<std::uint8_t> read_values(Reader& reader, const std::vector<std::int64_t>& shape) {
  const auto size = static_cast<std::size_t>(c10::multiply_integers(shape));
  std::vector<std::uint8_t> values;
  std::size_t count = 0;
  while (count == values.size() && count < size) {
    values.resize(std::min(size, (4 * count) + 4096));
    count += reader.read(std::span(values).subspan(count));
  }
  if (count != size) {
    reader.refuse(
        fmt::format("is truncated: it has {} of the {} bytes that its header announces; "
                    "download it again",
                    count, size));
  }
  // Reading to the end also makes zlib verify its checksum.
  if (std::array<std::uint8_t, 1> extra{}; reader.read(extra) != 0) {
    reader.refuse("is longer than its header announces; download it again, in binary mode");
  }
  return values;
}

}  // namespace

at::Tensor read_idx_images(const std::filesystem::path& path) {
  Reader reader(path);
  const std::vector<std::int64_t> shape = read_shape(reader, /*of_labels=*/false);
  const std::vector<std::uint8_t> values = read_values(reader, shape);
  at::Tensor images = at::empty({shape[0], shape[1], shape[2]}, at::kByte);
  std::ranges::copy(values, images.data_ptr<std::uint8_t>());
  return images;
}

at::Tensor read_idx_labels(const std::filesystem::path& path) {
  Reader reader(path);
  const std::vector<std::int64_t> shape = read_shape(reader, /*of_labels=*/true);
  const std::vector<std::uint8_t> values = read_values(reader, shape);
  const std::int64_t width = shape.back();
  const std::int64_t row_bytes = std::ssize(values) / shape[0];
  at::Tensor labels = at::empty({shape[0]}, at::kLong);
  for (std::int64_t row = 0;
       std::int64_t& label : std::span(labels.data_ptr<std::int64_t>(), shape[0])) {
    label = 0;
    for (const std::uint8_t byte : std::span(values).subspan(row * row_bytes, width)) {
      label = (label << 8) | byte;
    }
    // Wider integers are signed.
    if (label > (width == 2 ? INT16_MAX : kMaxLabel)) {
      reader.refuse(fmt::format(
          "has a label in row {} that is negative or above {}; number the classes from 0", row,
          kMaxLabel));
    }
    ++row;
  }
  return labels;
}

}  // namespace examples
