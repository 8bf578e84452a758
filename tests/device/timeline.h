#pragma once

// The simulator computes at once, so it checks ordering by bookkeeping: each stream has a vector
// clock, and each allocation remembers which stream wrote which of its bytes, and when.

#include <c10/core/Stream.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "support/error.h"

namespace detddp::test {

class Timeline {
 public:
  using Clock = std::map<std::uint64_t, std::int64_t>;

  static Timeline& instance() {
    static auto* const timeline = new Timeline();
    return *timeline;
  }

  void add_block(const void* data, std::size_t size, c10::Device device) {
    const std::scoped_lock lock(mutex_);
    blocks_.insert_or_assign(address(data), Block{address(data) + size, device, {}});
  }

  void remove_block(const void* data) {
    const std::scoped_lock lock(mutex_);
    blocks_.erase(address(data));
  }

  /// Throws unless the bytes are on the stream's device, and every write to them comes before.
  void access(c10::Stream stream, const void* data, std::size_t size, bool writes) {
    if (size == 0) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    const Write own{address(data), address(data) + size, id_of(stream), ++ticks_};
    const auto after = blocks_.upper_bound(own.begin);
    const auto block = after != blocks_.begin() ? std::prev(after) : blocks_.end();
    if (block == blocks_.end() || own.end > block->second.end ||
        block->second.device != stream.device()) {
      detail::fail("simulator: ", stream, " used memory that is not its device's");
    }
    Clock& seen = clocks_[own.stream];
    seen[own.stream] = own.tick;
    std::vector<Write>& earlier = block->second.writes;
    for (const Write& write : earlier) {
      if (write.begin < own.end && own.begin < write.end &&
          write.tick > std::max(seen[write.stream], host_[write.stream])) {
        detail::fail("simulator: ", stream, " did not wait for another stream's write");
      }
    }
    if (writes) {
      std::erase_if(earlier,
                    [&](const Write& old) { return own.begin <= old.begin && old.end <= own.end; });
      earlier.push_back(own);
    }
  }

  Clock now(c10::Stream stream) {
    const std::scoped_lock lock(mutex_);
    return clocks_[id_of(stream)];
  }

  void stream_waits(c10::Stream stream, const Clock& event) {
    const std::scoped_lock lock(mutex_);
    merge(clocks_[id_of(stream)], event);
  }

  void host_waits(c10::Stream stream) {
    const std::scoped_lock lock(mutex_);
    merge(host_, clocks_[id_of(stream)]);
  }

 private:
  struct Write {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::uint64_t stream;
    std::int64_t tick;
  };
  struct Block {
    std::uintptr_t end;
    c10::Device device;
    std::vector<Write> writes;
  };

  static std::uintptr_t address(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }
  static std::uint64_t id_of(c10::Stream stream) {
    return (stream.id() * 256) + stream.device_index();
  }
  static void merge(Clock& into, const Clock& from) {
    for (const auto& [stream, tick] : from) {
      into[stream] = std::max(into[stream], tick);
    }
  }

  std::mutex mutex_;
  std::map<std::uintptr_t, Block> blocks_;
  std::map<std::uint64_t, Clock> clocks_;
  Clock host_;
  std::int64_t ticks_ = 0;
};

}  // namespace detddp::test
