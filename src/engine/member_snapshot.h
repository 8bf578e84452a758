#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "engine/module_adapter.h"

namespace detddp::detail {

/// A module's plain members at one moment, in aligned words, so that a pointer changes as a whole.
class MemberSnapshot {
 public:
  struct Word {
    /// The same in a module and its copies: the submodule's name, and the offset from the start of
    /// its first entry in `plain_members`.
    std::pair<std::string, std::ptrdiff_t> place;
    std::uint64_t value;
  };

  /// `module` must outlive it.
  explicit MemberSnapshot(const ModuleAdapter& module);

  /// The words that differ now, with their present values.
  std::vector<Word> changes() const;
  /// Takes on what has changed since `start`, where it agreed with that.
  void accept_changes_since(const MemberSnapshot& start);

 private:
  const std::vector<MemberBytes>* members_;
  std::vector<std::byte> bytes_;
};

}  // namespace detddp::detail
