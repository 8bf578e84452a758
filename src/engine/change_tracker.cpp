#include "engine/change_tracker.h"

#include <algorithm>

namespace detddp::detail {
namespace {

// Negative once the tensor is gone.
std::int64_t version_of(const WeakTensor& weak) {
  const auto tensor = weak.lock();
  if (!tensor) {
    return -1;
  }
  return tensor->version_counter().enabled() ? tensor->version_counter().current_version() : 0;
}

bool was_written(const std::pair<WeakTensor, std::int64_t>& entry) {
  return version_of(entry.first) != entry.second;
}

}  // namespace

std::vector<MemberSnapshot::Word> ChangeTracker::changes_since(
    const MemberSnapshot& snapshot) const {
  std::vector<MemberSnapshot::Word> words = snapshot.changes();
  std::erase_if(words, [&](const MemberSnapshot::Word& word) {
    const auto found = ignored_.find(word.place);
    return found != ignored_.end() && (word.changed & ~found->second) == 0;
  });
  return words;
}

bool ChangeTracker::is_due(CallKind kind, std::uint64_t step) const {
  const std::optional<Checked>& last = checked_[kind.index()];
  if (!last) {
    return is_doubtful_ || !changes_since(at_wrapping_).empty();
  }
  return !changes_since(last->members).empty() ||
         std::ranges::any_of(last->versions, was_written) ||
         (touches_ != last->touches && step - last->step >= last->steps_to_wait);
}

bool ChangeTracker::is_urgent(CallKind kind) const {
  const std::optional<Checked>& last = checked_[kind.index()];
  const bool is_new = std::ranges::none_of(checked_, &std::optional<Checked>::has_value);
  return (is_new && is_doubtful_ && !is_from_factory_) ||
         !changes_since(last ? last->members : at_wrapping_).empty() ||
         (last ? std::ranges::any_of(last->versions, was_written) : was_any_written());
}

void ChangeTracker::set_checked(CallKind kind, std::uint64_t step,
                                const std::vector<WeakTensor>& tensors) {
  std::optional<Checked>& last = checked_[kind.index()];
  std::uint64_t wait = last ? last->steps_to_wait : 0;
  if (last && touches_ != last->touches && step - last->step >= wait) {
    // At the longest, three trials cost under 1% of the steps between them.
    wait = std::min<std::uint64_t>((2 * wait) + 1, 511);
  }
  last = Checked{MemberSnapshot(*module_), {}, step, touches_, wait};
  for (const WeakTensor& tensor : tensors) {
    last->versions.emplace_back(tensor, version_of(tensor));
  }
}

std::optional<std::uint64_t> ChangeTracker::last_check(CallKind kind) const {
  const std::optional<Checked>& last = checked_[kind.index()];
  return last ? std::optional(last->step) : std::nullopt;
}

bool ChangeTracker::was_any_written() const {
  return std::ranges::any_of(checked_, [](const std::optional<Checked>& last) {
    return last && std::ranges::any_of(last->versions, [](const auto& entry) {
             return !entry.first.expired() && was_written(entry);
           });
  });
}

std::optional<std::string> ChangeTracker::unfollowed_change(const ModuleAdapter& copy) const {
  for (const MemberSnapshot::Word& word : changes_since(at_wrapping_)) {
    if (word.is_user_code && !MemberSnapshot::has(copy, word)) {
      return "a member of " + submodule(word.place.first);
    }
  }
  return was_any_written() ? std::optional("an unregistered tensor") : std::nullopt;
}

void ChangeTracker::ignore(const std::vector<MemberSnapshot::Word>& words) {
  for (const MemberSnapshot::Word& word : words) {
    ignored_[word.place] |= word.extent;
  }
}

void ChangeTracker::accept(c10::function_ref<void()> change) {
  const MemberSnapshot start(*module_);
  std::vector<std::pair<WeakTensor, std::int64_t>*> unwritten;
  for (std::optional<Checked>& last : checked_) {
    if (!last) {
      continue;
    }
    for (auto& entry : last->versions) {
      if (!was_written(entry)) {
        unwritten.push_back(&entry);
      }
    }
  }
  change();
  for (auto* entry : unwritten) {
    entry->second = version_of(entry->first);
  }
  at_wrapping_.accept_changes_since(start);
  for (std::optional<Checked>& last : checked_) {
    if (last) {
      last->members.accept_changes_since(start);
    }
  }
}

}  // namespace detddp::detail
