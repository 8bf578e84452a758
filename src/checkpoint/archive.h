#pragma once

#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "checkpoint/snapshot_file.h"
#include "support/numbers.h"

namespace detddp::detail {

/// Lets one function describe a part of a run for both saving and loading. While loading, it only
/// reads and checks. Changes wait for `commit`, so a file that is refused changes nothing.
class Archive {
 public:
  /// For saving.
  Archive() = default;
  /// For loading. `file` is for messages.
  Archive(Snapshot snapshot, std::string file);

  bool loading() const { return file_.has_value(); }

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

  /// Stores a fact, or refuses a file that has another.
  void require(const std::string& key, const std::string& value);
  /// Stores a dense tensor, or restores it in place.
  void weights(const std::string& key, const at::Tensor& tensor);
  void on_commit(std::function<void()> change);

  [[noreturn]] void refuse(const std::string& why) const;
  /// Refuses a file that holds something that was not asked for.
  void check_all_taken() const;
  void commit();

  Snapshot& snapshot() { return snapshot_; }

 private:
  at::Tensor serialize_dense(const std::string& key, const at::Tensor& value);

  Snapshot snapshot_;
  std::optional<std::string> file_;
  std::vector<std::function<void()>> changes_;
};

}  // namespace detddp::detail
