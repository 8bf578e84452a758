#include "runtime/rng_registry.h"

#include "support/error.h"

namespace detddp::detail {

Generator RngRegistry::generator(std::string_view lane_name, std::int64_t rank,
                                 std::uint64_t epoch) const {
  return Generator({seed_, static_cast<std::uint64_t>(rank), lane(lane_name), epoch});
}

std::shared_ptr<RngRegistry::Entry> RngRegistry::add(const std::string& kind,
                                                     const std::optional<std::string>& name) {
  std::erase_if(entries_, [](const auto& item) { return item.second.expired(); });
  auto entry = std::make_shared<Entry>(name ? *name : std::to_string(unnamed_[kind]++));
  if (!entries_.emplace(Key(kind, entry->name), entry).second) {
    fail("the job already has a ", kind, " named \"", entry->name,
         "\", and two would draw the same random numbers; give each its own name");
  }
  return entry;
}

std::shared_ptr<RngRegistry::Entry> RngRegistry::find(const Key& key) const {
  const auto found = entries_.find(key);
  return found != entries_.end() ? found->second.lock() : nullptr;
}

std::vector<std::shared_ptr<RngRegistry::Entry>> RngRegistry::living(
    const std::string& kind) const {
  std::vector<std::shared_ptr<Entry>> found;
  for (const auto& [key, weak] : entries_) {
    if (auto entry = weak.lock(); entry && key.first == kind) {
      found.push_back(std::move(entry));
    }
  }
  return found;
}

std::set<RngRegistry::Key> RngRegistry::advanced() const {
  std::set<Key> keys;
  for (const auto& [key, weak] : entries_) {
    if (const auto entry = weak.lock(); entry && entry->has_advanced) {
      keys.insert(key);
    }
  }
  return keys;
}

}  // namespace detddp::detail
