#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "engine/module_adapter.h"

namespace detddp::detail {

/// Words for the submodule of this name.
std::string submodule(const std::string& name);

/// A module's plain members at one moment, in aligned words, so that a pointer changes as a whole.
class MemberSnapshot {
 public:
  /// The same in a module and its copies: the submodule's name, and the offset from the start of
  /// its first entry in `plain_members`.
  using Place = std::pair<std::string, std::ptrdiff_t>;

  struct Word {
    Place place;
    std::uint64_t value = 0;
    /// A bit for each byte of the aligned word: those that changed, and the likely extent of the
    /// members that they belong to.
    std::uint8_t changed = 0;
    std::uint8_t extent = 0;
    bool is_user_code = false;
  };

  /// `module` must outlive it.
  explicit MemberSnapshot(const ModuleAdapter& module);

  /// The words that differ now, with their present values.
  std::vector<Word> changes() const;
  /// Whether another module of the same type has the word's changed bytes too.
  static bool has(const ModuleAdapter& other, const Word& word);
  /// Takes on what has changed since `start`, where it agreed with that.
  void accept_changes_since(const MemberSnapshot& start);

 private:
  const std::vector<MemberBytes>* members_;
  std::vector<std::byte> bytes_;
};

}  // namespace detddp::detail
