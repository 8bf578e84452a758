#pragma once

// A stand-in for a GPU does its work at once, so it checks ordering by bookkeeping: each stream has
// a vector clock, and each allocation remembers which stream used which of its bytes, and when.

#include <c10/core/Stream.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "support/error.h"

namespace detddp::test {

/// Thread-safe. Misuse throws `Error`.
class Timeline {
 public:
  /// By stream: the last of its ticks that is known to be over.
  using Clock = std::map<std::uint64_t, std::int64_t>;

  static Timeline& instance() {
    static auto* const timeline = new Timeline();
    return *timeline;
  }

  /// With `pool`, the memory is from that stream's cache, and its queued work may still use it.
  void add_block(const void* data, std::size_t size, c10::Device device,
                 std::optional<c10::Stream> pool = {}) {
    const std::scoped_lock lock(mutex_);
    Block block{address(data) + size, device, {}};
    if (pool) {
      const std::uint64_t id = id_of(*pool);
      block.accesses.push_back({address(data), block.end, id, clocks_[id][id], true});
    }
    blocks_.insert_or_assign(address(data), std::move(block));
  }

  /// With `pool`, the memory goes to that stream's cache, and every use must come before.
  void remove_block(const void* data, std::optional<c10::Stream> pool = {}) {
    const std::scoped_lock lock(mutex_);
    const auto node = blocks_.extract(address(data));
    if (node && pool && !std::ranges::all_of(node.mapped().accesses, [&](const Access& earlier) {
          return comes_before(earlier, id_of(*pool));
        })) {
      detail::fail("memory of ", *pool, " was freed while another stream may still use it");
    }
  }

  /// The bytes must be on the stream's device, unless this is a `peer` copy, and each conflicting
  /// access must come before. Returns this one's tick.
  std::int64_t access(c10::Stream stream, const void* data, std::size_t size, bool writes,
                      bool peer = false) {
    const std::scoped_lock lock(mutex_);
    const Access own{address(data), address(data) + size, id_of(stream), ++ticks_, writes};
    clocks_[own.stream][own.stream] = own.tick;
    if (size == 0) {
      return own.tick;
    }
    const auto after = blocks_.upper_bound(own.begin);
    const auto block = after != blocks_.begin() ? std::prev(after) : blocks_.end();
    if (block == blocks_.end() || own.end > block->second.end ||
        (!peer && block->second.device != stream.device())) {
      detail::fail(stream, " used memory that is not its device's");
    }
    std::vector<Access>& accesses = block->second.accesses;
    for (const Access& earlier : accesses) {
      if (earlier.begin < own.end && own.begin < earlier.end && (writes || earlier.writes) &&
          !comes_before(earlier, own.stream)) {
        detail::fail(stream, " did not wait for another stream's ",
                     earlier.writes ? "write" : "read");
      }
    }
    std::erase_if(accesses, [&](const Access& earlier) {
      return earlier.tick <= host_[earlier.stream] ||
             (own.begin <= earlier.begin && earlier.end <= own.end &&
              (writes || (!earlier.writes && earlier.stream == own.stream)));
    });
    accesses.push_back(own);
    return own.tick;
  }

  Clock now(c10::Stream stream) {
    const std::scoped_lock lock(mutex_);
    return clocks_[id_of(stream)];
  }

  static void merge(Clock& into, const Clock& from) {
    for (const auto& [stream, tick] : from) {
      into[stream] = std::max(into[stream], tick);
    }
  }

  static bool includes(const Clock& clock, c10::Stream stream, std::int64_t tick) {
    const auto found = clock.find(id_of(stream));
    return found != clock.end() && found->second >= tick;
  }

  void stream_waits(c10::Stream stream, const Clock& event) {
    const std::scoped_lock lock(mutex_);
    merge(clocks_[id_of(stream)], event);
  }

  void host_waits(const Clock& event) {
    const std::scoped_lock lock(mutex_);
    merge(host_, event);
  }
  void host_waits(c10::Stream stream) { host_waits(now(stream)); }

  bool host_has_seen(const Clock& event) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::all_of(
        event, [&](const auto& entry) { return entry.second <= host_[entry.first]; });
  }

 private:
  struct Access {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::uint64_t stream;
    std::int64_t tick;
    bool writes;
  };
  struct Block {
    std::uintptr_t end;
    c10::Device device;
    std::vector<Access> accesses;
  };

  static std::uintptr_t address(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }
  static std::uint64_t id_of(c10::Stream stream) {
    return (stream.id() * 256) + stream.device_index();
  }
  bool comes_before(const Access& earlier, std::uint64_t stream) {
    return earlier.tick <= std::max(clocks_[stream][earlier.stream], host_[earlier.stream]);
  }

  std::mutex mutex_;
  std::map<std::uintptr_t, Block> blocks_;
  std::map<std::uint64_t, Clock> clocks_;
  Clock host_;
  std::int64_t ticks_ = 0;
};

}  // namespace detddp::test
