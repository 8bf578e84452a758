#pragma once

// Ordinary LibTorch data code, which knows nothing of detddp.

#include <torch/data.h>

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace examples {

/// The target of a place that only pads a shard. It is what cross-entropy ignores.
inline constexpr std::int64_t kPadding = -100;

/// Pieces of 2 to `context + 1` bytes, which end with a line where one ends within reach. Each
/// starts with the last byte of the one before, so every byte but the first is a target once.
inline std::vector<std::string_view> cut_into_passages(std::string_view text, std::size_t context) {
  std::vector<std::string_view> passages;
  while (text.size() > 1) {
    const std::string_view reach = text.substr(0, context + 1);
    const std::size_t line_end = reach.rfind('\n');
    passages.push_back(line_end != 0 && line_end != std::string_view::npos
                           ? reach.substr(0, line_end + 1)
                           : reach);
    text.remove_prefix(passages.back().size() - 1);
  }
  return passages;
}

struct PaddedShard : torch::data::Example<> {
  /// The targets that are not padding. Counting them on a GPU would make the host wait.
  std::int64_t tokens = 0;
};

/// Each shard is padded to its own longest passage. The text must outlive it.
class Passages : public torch::data::datasets::BatchDataset<Passages, PaddedShard> {
 public:
  explicit Passages(std::vector<std::string_view> passages)
      : passages_(std::make_shared<const std::vector<std::string_view>>(std::move(passages))) {}

  PaddedShard get_batch(at::ArrayRef<std::size_t> indices) override {
    std::int64_t length = 0;
    for (const std::size_t index : indices) {
      length = std::max(length, std::ssize((*passages_)[index]) - 1);
    }
    const torch::Tensor tokens = torch::zeros({std::ssize(indices), length}, torch::kLong);
    const torch::Tensor targets = torch::full_like(tokens, kPadding);
    auto token = tokens.accessor<std::int64_t, 2>();
    auto target = targets.accessor<std::int64_t, 2>();
    for (std::int64_t row = 0; row < std::ssize(indices); ++row) {
      const std::string_view passage = (*passages_)[indices[row]];
      for (std::int64_t place = 0; place + 1 < std::ssize(passage); ++place) {
        token[row][place] = static_cast<unsigned char>(passage[place]);
        target[row][place] = static_cast<unsigned char>(passage[place + 1]);
      }
    }
    return {{tokens, targets}, targets.ne(kPadding).sum().item<std::int64_t>()};
  }

  std::optional<std::size_t> size() const override { return passages_->size(); }

 private:
  std::shared_ptr<const std::vector<std::string_view>> passages_;
};

}  // namespace examples
