#include "distributed/schedule.h"

namespace detddp::detail {

Schedule::Schedule(const Topology& topology, std::int64_t process, std::int64_t count)
    : own_slice(Range{0, count}.part(process, topology.size())) {
  for (std::int64_t peer = 0; peer < topology.size(); ++peer) {
    slices.push_back(Range{0, count}.part(peer, topology.size()));
    if (peer == process) {
      continue;
    }
    for (std::size_t subtree = 0; subtree < topology.subtrees(process).size(); ++subtree) {
      sends.push_back({peer, subtree, slices.back()});
    }
    for (std::size_t subtree = 0; subtree < topology.subtrees(peer).size(); ++subtree) {
      receives.push_back({peer, subtree, own_slice});
    }
  }
}

std::int64_t Schedule::numbers_sent() const {
  std::int64_t numbers = own_slice.size() * (std::ssize(slices) - 1);
  for (const SliceTransfer& send : sends) {
    numbers += send.slice.size();
  }
  return numbers;
}

}  // namespace detddp::detail
