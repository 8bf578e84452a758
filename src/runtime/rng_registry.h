#pragma once

#include <detddp/generator.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace detddp::detail {

/// A job's random streams: the main one, and the names that key those of its models and loaders.
class RngRegistry {
 public:
  /// A model's or loader's name, which is taken for as long as the entry lives.
  struct Entry {
    std::string name;
    std::weak_ptr<void> owner;
    /// Whether it has state that a checkpoint would need.
    bool has_advanced = false;
  };
  /// A kind, such as "model" or "loader", and a name.
  using Key = std::pair<std::string, std::string>;

  explicit RngRegistry(std::uint64_t seed) : seed_(seed), main_(generator("main")) {}

  /// The start of a stream. Thread-safe.
  Generator generator(std::string_view lane_name, std::int64_t rank = 0,
                      std::uint64_t epoch = 0) const;
  /// The stream of the job's own thread.
  Generator& main() { return main_; }

  /// Without a name, an entry is named by its number among the unnamed of its kind. Throws `Error`
  /// if the name is taken.
  std::shared_ptr<Entry> add(const std::string& kind, const std::optional<std::string>& name);
  /// Null if there is none.
  std::shared_ptr<Entry> find(const Key& key) const;
  std::vector<std::shared_ptr<Entry>> living(const std::string& kind) const;
  /// The living entries that have advanced.
  std::set<Key> advanced() const;

 private:
  std::uint64_t seed_;
  Generator main_;
  std::map<std::string, std::int64_t> unnamed_;
  std::map<Key, std::weak_ptr<Entry>> entries_;
};

}  // namespace detddp::detail
