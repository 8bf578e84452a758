#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <type_traits>

#include "checkpoint/snapshot_file.h"
#include "support/numbers.h"

namespace detddp::detail {

/// Lets one function describe a part of a run for both saving and loading. While loading, it only
/// reads and checks. Changes wait for `commit`, so a file that is refused changes nothing.
class Archive {
 public:
  /// For saving.
  explicit Archive(Snapshot start) : snapshot_(std::move(start)) {}
  /// For loading. `file` is for messages, and `device` takes what was saved from a GPU.
  Archive(Snapshot snapshot, std::string file, c10::Device device);

  bool loading() const { return file_.has_value(); }

  /// Whether an optional key is there. While saving, that is `is_saved`.
  bool has(const std::string& key, bool is_saved = false) const;
  /// While loading: a text that has not been taken, or an empty one.
  std::string peek(const std::string& key) const;
  std::size_t keys_left() const { return snapshot_.values.size() + snapshot_.tensors.size(); }

  // While saving, these store `value` and return it. While loading, they return the stored one.

  std::string serialize(const std::string& key, const std::string& value);
  /// Dense, sparse or undefined.
  at::Tensor serialize(const std::string& key, const at::Tensor& value);
  template <typename Number>
    requires std::is_arithmetic_v<Number>
  Number serialize(const std::string& key, Number value) {
    if constexpr (std::is_same_v<Number, bool>) {
      return serialize(key, value ? 1 : 0) != 0;
    } else {
      const auto number = from_text<Number>(serialize(key, to_text(value)));
      if (!number) {
        refuse("has a \"" + key +
               "\" that is not this kind of number; add it as the type it was saved as");
      }
      return *number;
    }
  }

  /// As a tensor, since the header holds only UTF-8.
  std::string serialize_bytes(const std::string& key, const std::string& value);
  /// Of a list, each of whose items has a key.
  std::size_t serialize_length(const std::string& key, std::size_t length);
  /// Keeps the tensor's strides, which can change bits, and whether it was on a GPU.
  at::Tensor serialize_placed(const std::string& key, const at::Tensor& value);
  /// Likewise, but it only refers to a tensor that is stored already.
  at::Tensor serialize_shared(const std::string& key, const at::Tensor& value);

  /// The run's own tensors that `serialize_placed` has been given, by key.
  const std::map<std::string, at::Tensor>& values() const { return values_; }
  /// Whether loading may copy `stored` into `target`: not if that is to get other values too.
  bool claim(const at::Tensor& target, const at::Tensor& stored);

  /// Stores a fact, or refuses a file that has another.
  void require(const std::string& key, const std::string& value);

  enum class Order : std::uint8_t { Early, Normal };
  void on_commit(std::function<void()> change, Order order = Order::Normal);

  [[noreturn]] void refuse(const std::string& why) const;
  /// Refuses a file that holds something that was not asked for.
  void check_all_taken() const;
  void commit();

  Snapshot& snapshot() { return snapshot_; }

 private:
  at::Tensor serialize_dense(const std::string& key, const at::Tensor& value);
  at::Tensor place(const std::string& key, at::Tensor value);

  Snapshot snapshot_;
  std::optional<std::string> file_;
  c10::Device device_ = c10::kCPU;
  /// While saving, each tensor's first key. While loading, the tensors that were taken.
  std::map<const void*, std::string> keys_;
  std::map<std::string, at::Tensor> taken_;
  std::map<std::string, at::Tensor> values_;
  std::map<const void*, at::Tensor> claims_;
  std::multimap<Order, std::function<void()>> changes_;
};

}  // namespace detddp::detail
