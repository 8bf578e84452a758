#include "distributed/store.h"

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <map>

#include "distributed/deadline.h"
#include "distributed/descriptors.h"
#include "distributed/loopback.h"
#include "support/error.h"

namespace detddp::detail {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

StorePtr open_tcp_store(const Launch& launch, std::chrono::milliseconds timeout) {
  const bool serves = launch.process == 0 && launch.process_0_serves_store;
  // The server has a connection to each process besides Gloo's.
  check_descriptors(serves ? 2 * launch.processes : 1);
  c10d::TCPStoreOptions options{
      .port = launch.port, .isServer = serves, .waitWorkers = false, .timeout = timeout};
  try {
    const PrivateSockets sockets;
    // TCPStore listens on every interface unless it is handed a bound socket.
    if (serves && launch.host_is_loopback) {
      options.masterListenFd = listen_on(launch.host, launch.port);
    }
    return with_deadline(timeout, "it does not answer", [host = launch.host, options] {
      return c10::make_intrusive<c10d::TCPStore>(host, options);
    });
  } catch (const std::exception&) {
    fail("Job: process ", launch.process, serves ? " cannot listen on " : " cannot reach ",
         launch.host, " port ", launch.port, " (", describe(std::current_exception()), "); ",
         serves ? "set MASTER_PORT to a free port, and MASTER_ADDR to this host"
                : "check MASTER_ADDR and MASTER_PORT, and that process 0 has started");
  }
}

}  // namespace

StorePtr open_store(const Launch& launch, std::chrono::milliseconds timeout) {
  // Kept for the life of the process: a peer's next Job may arrive before this one has ended.
  static auto* const stores = new std::map<std::string, StorePtr>;
  StorePtr& store = (*stores)[launch.store_file.value_or(concat(launch.host, ":", launch.port))];
  if (!store && launch.store_file) {
    store = c10::make_intrusive<c10d::FileStore>(*launch.store_file, -1);
  } else if (!store) {
    store = open_tcp_store(launch, timeout);
  }
  return store;
}

}  // namespace detddp::detail
