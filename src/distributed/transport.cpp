#include "distributed/transport.h"

namespace detddp::detail {

void Transport::exchange(Transfers transfers) {
  std::erase_if(transfers.sends, [](const Send& send) { return send.bytes.empty(); });
  std::erase_if(transfers.receives, [](const Receive& receive) { return receive.bytes.empty(); });
  for (const Send& send : transfers.sends) {
    bytes_sent_ += send.bytes.size();
  }
  if (!transfers.sends.empty() || !transfers.receives.empty()) {
    ++rounds_;
    run(transfers);
  }
}

}  // namespace detddp::detail
