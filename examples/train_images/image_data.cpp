#include "train_images/image_data.h"

#include <ATen/ATen.h>
#include <detddp/random_scope.h>
#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "train_images/idx_file.h"
#include "train_images/idx_folder.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kSmallestSide = 4;

LabelledImages read_split(const IdxFiles& files, std::size_t split) {
  const fs::path& images = files.images.at(split);
  const fs::path& labels = files.labels.at(split);
  LabelledImages data{read_idx_images(images), read_idx_labels(labels)};
  // EMNIST stores its images column by column.
  if (files.set.starts_with("emnist")) {
    data.images = data.images.transpose(1, 2).contiguous();
  }
  if (data.images.size(0) != data.labels.size(0)) {
    throw std::runtime_error(
        fmt::format("{} has {} images, but {} has {} labels; take both from one data set",
                    images.string(), data.images.size(0), labels.string(), data.labels.size(0)));
  }
  if (std::min(data.images.size(1), data.images.size(2)) < kSmallestSide) {
    throw std::runtime_error(fmt::format("{} has images of {}x{}; the models need at least 4x4",
                                         images.string(), data.images.size(1),
                                         data.images.size(2)));
  }
  return data;
}

}  // namespace

ImageData read_image_data(const fs::path& folder) {
  const IdxFiles files = find_idx_files(folder);
  ImageData data{folder.string(), read_split(files, 0), read_split(files, 1)};
  const at::Tensor& train = data.train.images;
  const at::Tensor& test = data.test.images;
  if (train.sizes().slice(1) != test.sizes().slice(1)) {
    throw std::runtime_error(
        fmt::format("in {}, training images are {}x{} but test images {}x{}; take all four files "
                    "from one data set",
                    folder.string(), train.size(1), train.size(2), test.size(1), test.size(2)));
  }
  data.classes =
      at::maximum(data.train.labels.max(), data.test.labels.max()).item<std::int64_t>() + 1;
  return data;
}

ImageData generate_image_data() {
  constexpr std::int64_t kClasses = 10;
  const detddp::RandomScope scope(detddp::StreamKey{.thread = detddp::lane("generated images")});
  const at::Tensor patterns =
      at::randint(40, {kClasses, 7, 7}, at::kByte).repeat_interleave(4, 1).repeat_interleave(4, 2);
  const auto split = [&](std::int64_t size) {
    const at::Tensor labels = at::randint(kClasses, {size}, at::kLong);
    return LabelledImages{
        patterns.index_select(0, labels) + at::randint(216, {size, 28, 28}, at::kByte), labels};
  };
  return {"a generated set", split(10000), split(2000), kClasses};
}

ImageData load_image_data(const std::optional<std::string>& wanted) {
  if (wanted) {
    return *wanted == "generated" ? generate_image_data() : read_image_data(*wanted);
  }
  for (const char* folder : {"/usr/share/datasets/fashion-mnist", EXAMPLES_FASHION_MNIST}) {
    if (fs::is_directory(folder)) {
      return read_image_data(folder);
    }
  }
  ImageData data = generate_image_data();
  data.source += ", since Fashion-MNIST is not installed (./dev demo fetches it)";
  return data;
}

}  // namespace examples
