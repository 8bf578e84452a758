#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/member_snapshot.h"

namespace detddp::detail {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// A module takes other paths in these, so each is checked by itself.
struct CallKind {
  bool training_mode;
  bool grad_mode;

  std::size_t index() const { return (training_mode ? 2 : 0) + (grad_mode ? 1 : 0); }
};

/// Knows whether a wrapped module may differ from its copies in a way that has not been checked.
class ChangeTracker {
 public:
  /// Without `is_doubtful`, the copies are taken to be right until the module changes.
  ChangeTracker(const ModuleAdapter& module, bool is_doubtful, bool is_from_factory)
      : module_(&module),
        is_doubtful_(is_doubtful),
        is_from_factory_(is_from_factory),
        at_wrapping_(module) {}

  bool is_due(CallKind kind, std::uint64_t step) const;
  /// Whether there is reason to expect a difference, and not merely no proof that there is none.
  bool is_urgent(CallKind kind) const;
  /// `tensors` are unregistered ones that the module read. A write to one is a change too.
  void set_checked(CallKind kind, std::uint64_t step, const std::vector<WeakTensor>& tensors);

  /// The step of the last check of this kind.
  std::optional<std::uint64_t> last_check(CallKind kind) const;
  /// Words for a member of the user's that was changed on the module and not on `copy`, if any.
  std::optional<std::string> unfollowed_change(const ModuleAdapter& copy) const;

  /// For members that the module's own forward writes, such as a cache.
  void ignore(const std::vector<MemberSnapshot::Word>& words);
  /// For a change that the copies get too.
  void accept(c10::function_ref<void()> change);
  /// The user has asked for the module, and may change what its members point to. Many loops ask on
  /// every step, so each check that this causes doubles the wait for the next. Thread-safe.
  void touch() { ++touches_; }

 private:
  struct Checked {
    MemberSnapshot members;
    std::vector<std::pair<WeakTensor, std::int64_t>> versions;
    std::uint64_t step;
    std::uint64_t touches;
    std::uint64_t steps_to_wait;
  };

  bool was_any_written() const;
  std::vector<MemberSnapshot::Word> changes_since(const MemberSnapshot& snapshot) const;

  const ModuleAdapter* module_;
  bool is_doubtful_;
  bool is_from_factory_;
  MemberSnapshot at_wrapping_;
  std::array<std::optional<Checked>, 4> checked_;
  std::map<MemberSnapshot::Place, std::uint8_t> ignored_;
  std::atomic<std::uint64_t> touches_ = 0;
};

}  // namespace detddp::detail
