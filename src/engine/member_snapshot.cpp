#include "engine/member_snapshot.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace detddp::detail {
namespace {

constexpr std::size_t kWord = sizeof(std::uint64_t);

std::span<const std::byte> first_word(std::span<const std::byte> bytes) {
  const std::size_t to_boundary = kWord - (reinterpret_cast<std::uintptr_t>(bytes.data()) % kWord);
  return bytes.first(std::min(bytes.size(), to_boundary));
}

// Calls `visit(member, word, position)` for each word that differs from `saved` at that position.
template <typename Visit>
void for_each_changed_word(const std::vector<MemberBytes>& members,
                           const std::vector<std::byte>& saved, const Visit& visit) {
  std::size_t position = 0;
  for (const MemberBytes& member : members) {
    auto rest = member.bytes;
    if (std::ranges::equal(rest, std::span(saved).subspan(position, rest.size()))) {
      position += rest.size();
      continue;
    }
    while (!rest.empty()) {
      const auto word = first_word(rest);
      if (!std::ranges::equal(word, std::span(saved).subspan(position, word.size()))) {
        visit(member, word, position);
      }
      position += word.size();
      rest = rest.subspan(word.size());
    }
  }
}

// A flag is one byte and a pointer eight. Anything else is taken to fill its half of the word.
void compare(std::span<const std::byte> now, const std::byte* saved, MemberSnapshot::Word& word) {
  const std::size_t start = reinterpret_cast<std::uintptr_t>(now.data()) % kWord;
  bool is_flag = true;
  for (std::size_t index = 0; index < now.size(); ++index) {
    if (now[index] != saved[index]) {
      is_flag &= word.changed == 0 && (now[index] | saved[index]) == std::byte{1};
      word.changed |= static_cast<std::uint8_t>(1U << (start + index));
    }
  }
  std::memcpy(&word.value, now.data(), now.size());
  const bool is_pointer = word.value >> 40U != 0 && word.value >> 48U == 0;
  for (const std::uint8_t half : std::array<std::uint8_t, 2>{0x0f, 0xf0}) {
    if (is_pointer || (word.changed & half) != 0) {
      word.extent |= is_flag ? word.changed : half;
    }
  }
}

}  // namespace

std::string submodule(const std::string& name) {
  return name.empty() ? "the module" : '"' + name + '"';
}

MemberSnapshot::MemberSnapshot(const ModuleAdapter& module) : members_(&module.plain_members()) {
  for (const MemberBytes& member : *members_) {
    bytes_.insert(bytes_.end(), member.bytes.begin(), member.bytes.end());
  }
}

std::vector<MemberSnapshot::Word> MemberSnapshot::changes() const {
  std::vector<Word> words;
  for_each_changed_word(
      *members_, bytes_, [&](const MemberBytes& member, auto word, std::size_t position) {
        const auto first = std::ranges::find(*members_, member.module, &MemberBytes::module);
        words.push_back({.place = {member.module, word.data() - first->bytes.data()},
                         .is_user_code = member.is_user_code});
        compare(word, &bytes_[position], words.back());
      });
  return words;
}

bool MemberSnapshot::has(const ModuleAdapter& other, const Word& word) {
  const std::vector<MemberBytes>& members = other.plain_members();
  const auto first = std::ranges::find(members, word.place.first, &MemberBytes::module);
  for (auto member = first; member != members.end() && member->module == first->module; ++member) {
    const std::ptrdiff_t offset = word.place.second - (member->bytes.data() - first->bytes.data());
    if (offset >= 0 && offset < std::ssize(member->bytes)) {
      const auto rest = member->bytes.subspan(offset);
      Word difference;
      compare(first_word(rest), reinterpret_cast<const std::byte*>(&word.value), difference);
      return (difference.changed & word.changed) == 0;
    }
  }
  return false;
}

void MemberSnapshot::accept_changes_since(const MemberSnapshot& start) {
  for_each_changed_word(
      *members_, start.bytes_, [&](const MemberBytes& /*member*/, auto word, std::size_t position) {
        if (std::memcmp(&bytes_[position], &start.bytes_[position], word.size()) == 0) {
          std::ranges::copy(word, &bytes_[position]);
        }
      });
}

}  // namespace detddp::detail
