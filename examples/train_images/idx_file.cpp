#include "train_images/idx_file.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <zlib.h>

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

std::vector<std::int64_t> read_shape(Reader& reader, int dims) {
  std::array<std::uint8_t, 4> word{};
  const std::size_t count = reader.read(word);
  if (count == 0) {
    reader.refuse("is empty; download it again");
  }
  if (word[0] == 0x1F && word[1] == 0x8B) {
    reader.refuse("was gzipped twice; gunzip it once");
  }
  if (word[0] != 0 || word[1] != 0) {
    reader.refuse("is not an IDX file; check that the download is the data, not a web page");
  }
  if (count == word.size() && word[2] != kUnsignedByte) {
    reader.refuse("does not hold unsigned bytes; convert it to IDX type 0x08");
  }
  if (count == word.size() && word[3] != dims) {
    reader.refuse(
        fmt::format("has {} dimensions, not {}; images have 3 and labels 1, so check "
                    "whether two files were swapped",
                    word[3], dims));
  }

  std::vector<std::int64_t> shape(dims);
  std::int64_t bytes = 1;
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
    bytes *= size;
    if (bytes > kMaxIdxBytes) {
      reader.refuse("announces more than the limit of 2 GiB; it is damaged, or must be split");
    }
  }
  return shape;
}

}  // namespace

at::Tensor read_idx(const std::filesystem::path& path, int dims) {
  Reader reader(path);
  at::Tensor values = at::empty(read_shape(reader, dims), at::kByte);
  const std::size_t count = reader.read({values.data_ptr<std::uint8_t>(), values.nbytes()});
  if (count != values.nbytes()) {
    reader.refuse(
        fmt::format("is truncated: it has {} of the {} bytes that its header announces; "
                    "download it again",
                    count, values.nbytes()));
  }
  // Reading to the end also makes zlib verify its checksum.
  if (std::array<std::uint8_t, 1> extra{}; reader.read(extra) != 0) {
    reader.refuse("is longer than its header announces; download it again, in binary mode");
  }
  return values;
}

}  // namespace examples
