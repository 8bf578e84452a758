#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "trace/operator_listener.h"

namespace detddp::detail {

/// Notes where operators write to memory that none of them allocated, and can undo that. It sees
/// writes through `data()` too, but none through a raw pointer.
class WriteJournal final : public OperatorListener {
 public:
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  struct Write {
    WeakStorage storage;
    std::span<const std::byte> memory;
    /// The first operator that wrote there.
    std::string by;
    /// Whether it was passed as a normalisation layer's running mean or variance.
    bool is_statistic = false;
    /// The bytes before that.
    at::Tensor earlier;
  };

  explicit WriteJournal(bool can_undo = true) : can_undo_(can_undo) {}

  /// Those to memory that is still allocated.
  std::vector<Write> writes() const;

  /// Leaves version counters alone, and memory that has been freed.
  void undo() const {
    undo([](const Write& /*write*/) { return true; });
  }
  void undo(c10::function_ref<bool(const Write&)> is_chosen) const;
  /// A journal whose `undo` brings the same memory back to what it holds now.
  WriteJournal present() const;

 private:
  struct Seen {
    /// Keeps its address from being used again, but not its memory.
    WeakStorage storage;
    bool is_new;
  };

  void before(const at::RecordFunction& call) override;
  void after(const at::RecordFunction& call, bool is_outermost) override;
  /// Returns whether the tensor's storage was first seen as a result.
  bool see(const at::Tensor& tensor, bool is_result);
  void add(const at::Tensor& tensor, const char* by, bool is_statistic);

  bool can_undo_;
  std::unordered_map<const c10::StorageImpl*, Seen> seen_;
  std::vector<Write> writes_;
};

}  // namespace detddp::detail
