#include "train_images/image_data.h"

#include <zlib.h>

#include <random>

#include "examples/image_files.h"
#include "support/checks.h"
#include "train_images/idx_file.h"

namespace detddp::test {
namespace {

namespace fs = std::filesystem;

struct ImageDataFiles : testing::Test {
  std::string content(const fs::path& folder) const {
    const examples::ImageData data = examples::read_image_data(folder);
    return digest({data.train.images, data.train.labels, data.test.images, data.test.labels});
  }

  std::string gzipped(const std::string& bytes) const {
    const ScratchFolder scratch;
    gzFile file = gzopen((scratch.path() / "z").c_str(), "wb");
    gzfwrite(bytes.data(), 1, bytes.size(), file);
    gzclose(file);
    return read_file(scratch.path() / "z");
  }

  testing::AssertionResult refuses(const std::string& bytes, Words words) const {
    write_file(images, bytes);
    return refused<std::runtime_error>([&] { content(files.path()); }, words);
  }

  ImageFiles files;
  fs::path images = files.path() / "train-images-idx3-ubyte";
  std::string clean = read_file(images);
};

TEST_F(ImageDataFiles, ReadAlikeHoweverTheyWereSaved) {
  const std::string expected = content(files.path());
  EXPECT_EQ(idx_bytes(examples::read_idx_images(images)), clean);
  fs::remove(images);
  for (const char* name :
       {"train-images-idx3-ubyte.gz", "train-images.idx3-ubyte", "Train-Images.IDX3-ubyte.GZ",
        "raw/train-images-idx3-ubyte", "train-images-idx3-ubyte/train-images-idx3-ubyte"}) {
    for (const std::string& bytes :
         {clean, gzipped(clean), gzipped(clean.substr(0, 9)) + gzipped(clean.substr(9))}) {
      write_file(files.path() / name, bytes);
      EXPECT_EQ(content(files.path()), expected) << name;
      fs::remove(files.path() / name);
    }
  }
}

TEST_F(ImageDataFiles, EmnistAndQmnistReadAsTheyAreDistributed) {
  const examples::ImageData mnist = examples::read_image_data(files.path());
  const ScratchFolder emnist;
  const ScratchFolder qmnist;
  for (const auto& [split, data] :
       {std::pair<std::string, examples::LabelledImages>{"train", mnist.train},
        {"test", mnist.test}}) {
    for (const std::string set : {"gzip/emnist-letters-", "gzip/emnist-digits-"}) {
      write_file(emnist.path() / (set + split + "-images-idx3-ubyte.gz"),
                 gzipped(idx_bytes(data.images.transpose(1, 2).contiguous())));
      write_file(emnist.path() / (set + split + "-labels-idx1-ubyte.gz"),
                 gzipped(idx_bytes(data.labels.to(at::kByte))));
    }
    // Eight big-endian integers for each image, of which the first is its class.
    const at::Tensor table = torch::full({data.labels.size(0), 8, 4}, 255, torch::kByte);
    table.select(1, 0).zero_().select(1, 3).copy_(data.labels);
    write_file(qmnist.path() / ("qmnist-" + split + "-labels-idx2-int"),
               idx_bytes(table).erase(12, 4).replace(2, 2, "\x0c\x02"));
    write_file(qmnist.path() / ("qmnist-" + split + "-images-idx3-ubyte"), idx_bytes(data.images));
    write_file(qmnist.path() / ("._qmnist-" + split + "-images-idx3-ubyte"), "of macOS");
  }
  EXPECT_EQ(content(qmnist.path()), content(files.path()));
  EXPECT_EQ(content(emnist.path() / "emnist-letters"), content(files.path()));
  EXPECT_TRUE(refused<std::runtime_error>([&] { content(emnist.path()); },
                                          {"emnist-digits, emnist-letters", "name one"}));

  const fs::path labels = qmnist.path() / "qmnist-test-labels-idx2-int";
  write_file(labels, read_file(labels).replace(12, 1, "\xff"));
  EXPECT_TRUE(
      refused<std::runtime_error>([&] { content(qmnist.path()); }, {"row 0 that is negative"}));
}

TEST_F(ImageDataFiles, EachFaultIsNamed) {
  const std::string zipped = gzipped(clean);
  EXPECT_TRUE(refuses("", {"train-images-idx3-ubyte is empty"}));
  EXPECT_TRUE(refuses(clean.substr(0, 7), {"truncated"}));
  EXPECT_TRUE(refuses(clean.substr(0, 116), {"100 of the 16240 bytes"}));
  EXPECT_TRUE(refuses(zipped.substr(0, zipped.size() / 2), {"truncated gzip"}));
  EXPECT_TRUE(refuses(zipped.substr(0, zipped.size() - 8) + "12345678", {"damaged gzip"}));
  EXPECT_TRUE(refuses(gzipped(zipped), {"twice"}));
  EXPECT_TRUE(refuses(clean + "\n", {"longer"}));
  EXPECT_TRUE(refuses("<html>Not found</html>", {"not an IDX file"}));
  EXPECT_TRUE(refuses(clean.substr(0, 4) + std::string(12, '\xff'), {"2 GiB"}));
  EXPECT_TRUE(refuses(idx_bytes(torch::zeros({203}, torch::kByte)), {"swapped"}));
  EXPECT_TRUE(
      refuses(idx_bytes(torch::zeros({5, 8, 10}, torch::kByte)), {"5 images", "203 labels"}));
  EXPECT_TRUE(refuses(idx_bytes(torch::zeros({203, 9, 9}, torch::kByte)), {"9x9", "8x10"}));
  fs::remove(images);
  EXPECT_TRUE(refused<std::runtime_error>([&] { content(files.path()); },
                                          {"has no file train-images-idx3-ubyte"}));
  EXPECT_TRUE(refused<std::runtime_error>([&] { content(images); }, {"not a folder"}));
}

TEST_F(ImageDataFiles, AMutatedGzipFileIsRefusedOrReadsTheSame) {
  const std::string zipped = gzipped(clean);
  std::mt19937 random(1);
  int refusals = 0;
  for (int trial = 0; trial < 200; ++trial) {
    std::string bytes = zipped;
    bytes[trial < 20 ? trial : random() % bytes.size()] ^= static_cast<char>(1 << (random() % 8));
    write_file(images, bytes);
    try {
      EXPECT_EQ(idx_bytes(examples::read_idx_images(images)), clean);
    } catch (const std::runtime_error&) {
      ++refusals;
    }
  }
  EXPECT_GT(refusals, 180);
}

}  // namespace
}  // namespace detddp::test
